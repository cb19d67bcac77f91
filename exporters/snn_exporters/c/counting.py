"""Counts instructions on the emulated Cortex-M4: of a sample, of each layer, and of the worst step."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from snn_exporters.c import cortex_m4
from snn_exporters.c.emit.rewrites import MOST_EVENTS
from snn_exporters.c.rendering import render

MOST_SAMPLES = 32
BUDGET = 2 * 10**8  # instructions for one pass over the samples; there are up to four
CLOCK_SHIFT = 7  # an instruction then takes over three ticks of SysTick, so each is seen
SAMPLES_FILE = "samples.bin"
PUBLIC_NAMES = ("reset", "step", "step_events", "readout", "run", "to_input", "to_input_at", "input_scales")


@dataclass(frozen=True)
class Instructions:
    """Means over so many `samples`, and the largest of their steps.

    `by_layer` are of the same runs as `a_sample`. The figures `from_events` are None without event input.
    """

    samples: int
    a_sample: int
    by_layer: Counter[str]
    worst_step: int
    a_sample_from_events: int | None = None
    worst_step_from_events: int | None = None


def spread(samples: np.ndarray, most: int) -> np.ndarray:
    """The middle one of each of `most` equal parts."""
    count = min(most, len(samples))
    return samples[(2 * np.arange(count) + 1) * len(samples) // (2 * count)]


def counted(build: cortex_m4.Build, samples: np.ndarray) -> Instructions:
    """Check the folder's stored samples, and then count on `samples`, which are as the C code takes them."""
    code = build.code
    one = cortex_m4.instructions(build.emulate(Path("main.c")))
    usual = spread(samples, int(np.clip(BUDGET // one, 1, MOST_SAMPLES)))
    frames = samples.reshape(len(samples), -1, code.frame_size)
    busiest = samples[np.count_nonzero(frames, axis=2).max(1).argmax()]  # for the worst step alone
    chosen = np.concatenate([usual, busiest[None]])
    (build.scratch / SAMPLES_FILE).write_bytes(chosen.astype(code.input_type.newbyteorder("<")).tobytes())

    most_events = int(chosen.reshape(-1, code.frame_size).sum(1).max())
    can_be_lists = code.takes_events and chosen.min() >= 0 and most_events <= MOST_EVENTS
    source = build.scratch / "count-instructions.c"  # no network can have this name
    values = {"public": PUBLIC_NAMES, "samples_file": SAMPLES_FILE, "slowdown": 2**CLOCK_SHIFT}
    text = render("counter.c", code, most_events=most_events if can_be_lists else None, **values)
    source.write_text(text, encoding="ascii")
    rows = np.array([line.split() for line in build.emulate(source, CLOCK_SHIFT).splitlines()], np.int64)

    means, largest = np.rint(rows[:-1].mean(0)).astype(int).tolist(), rows.max(0).tolist()
    by_layer: Counter[str] = Counter()
    for function, taken in zip(code.functions, means[1:], strict=False):
        by_layer[function.path] += taken
    worst_step = largest[len(code.functions) + 2]
    from_events = (means[-2], largest[-1]) if can_be_lists else ()
    return Instructions(len(usual), means[0], by_layer, worst_step, *from_events)
