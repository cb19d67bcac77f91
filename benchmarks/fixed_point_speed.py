"""The fixed-point engine against Lava on the demo network, for each sample, start-up excluded.

python benchmarks/fixed_point_speed.py
"""

import tempfile
import time
from importlib.resources import files
from pathlib import Path

import numpy as np

import snn_deploy
from snn_deploy.targets import Job
from snn_exporters.lava import LavaTarget
from snn_exporters.loihi.engine import FixedEngine
from snn_exporters.loihi.quantise import quantise

DEMO = files("snn_deploy") / "demo_files"
LAVA_SAMPLES = 32


def seconds_in_lava(target, job, images, expected):
    """The difference between a long batch and a short one leaves out the steps that fill the pipeline."""
    batches = [images[:1], images[:1], images[: 1 + LAVA_SAMPLES]]
    with tempfile.TemporaryDirectory() as folder:
        target.write(job, Path(folder))
        ends = []
        for trace in target.run(job, Path(folder), batches, record=False):
            ends.append(time.perf_counter())
            assert np.array_equal(trace.output, expected[: len(trace.output)])
    short, long = np.diff(ends)
    return (long - short) / LAVA_SAMPLES


def main():
    images = np.load(DEMO / "images.npz")["x"].reshape(-1, 1, 28, 28).astype(np.float32) / 255
    graph = snn_deploy.load(str(DEMO / "demo.safetensors"))
    network = quantise(graph, images[:256])
    engine, many = FixedEngine(network), np.tile(images, (10, 1, 1, 1))
    started = time.perf_counter()
    expected = engine.trace(many).output
    ours = (time.perf_counter() - started) / len(many)
    print(f"fixed-point engine    {ours * 1e3:8.3f} ms a sample")
    for name, stock in [("Lava, stock models", True), ("Lava, faster models", False)]:
        seconds = seconds_in_lava(
            LavaTarget(stock=stock), Job(graph=graph, examples=images, fixed=network), images, expected
        )
        print(f"{name:21} {seconds * 1e3:8.3f} ms a sample, {seconds / ours:,.0f} times the engine's")


if __name__ == "__main__":
    main()
