"""A program that is stepped on past the model's T, and inputs that long."""

from dataclasses import replace

import numpy as np

from snn_deploy import ir
from snn_deploy.program.program import Program

STREAM_SAMPLES = 10  # a stream is at least this many times as long as a sample


def streamed(program: Program, steps: int) -> Program:
    """One without latency, whose result is the output of each of so many steps. It records no spikes."""
    shape = (steps, *program.output.shape)
    collect = replace(program.collect, how=ir.Readout.STEPS, steps=range(steps), time_last=False, shape=shape)
    return replace(
        program, nodes=(*program.nodes[: program.nodes.index(program.collect)], collect), recorded={}
    )


def streams_from(samples: np.ndarray, count: int, length: int = STREAM_SAMPLES) -> np.ndarray:
    """So many streams [count, steps, ...], each of `length` samples [T, ...] drawn at random and joined."""
    drawn = np.random.default_rng(0).integers(len(samples), size=(count, length))
    return samples[drawn].reshape(count, -1, *samples.shape[2:])
