"""Capture networks drawn at random on quiet samples, and judge them on loud ones against PyTorch.

python benchmarks/capture_survey.py FIRST STOP [--refusals]
"""

import argparse
import logging
import sys
import time
from collections import Counter
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.frontends.pytorch.survey import judge


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed")
    parser.add_argument("stop", type=int, nargs="?", default=500, help="one past the last seed")
    parser.add_argument("--refusals", action="store_true", help="print those of networks that have a graph")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    counts, start = Counter[str](), time.process_time()
    for seed in range(arguments.first, arguments.stop):
        verdict = judge(seed)
        counts.update({verdict.outcome: 1, "all": 1, "firing": verdict.fires})
        counts["steered"] += verdict.outcome == "refused" and verdict.steers
        if verdict.outcome == "wrong" or (
            arguments.refusals and verdict.outcome == "refused" and not verdict.steers
        ):
            print(verdict.outcome, verdict.detail, flush=True)
    outcomes = ", ".join(f"{counts[each]} {each}" for each in ("exact", "refused", "wrong"))
    print(
        f"{counts['all']} models: {outcomes}\n"
        f"{counts['steered']} of the refused are steered by their data, and have no graph\n"
        f"{counts['firing']} gave outputs that differ between the judged samples\n"
        f"{(time.process_time() - start) / max(counts['all'], 1):.3f} s of CPU a model"
    )
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
