"""Draw how data, time, output and labels are written, and judge accuracy, T and counts against the truth.

python benchmarks/reading_survey.py FIRST STOP
"""

import argparse
import logging
import sys
import time
from collections import Counter
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.settling.survey import judge

OUTCOMES = ("right", "asked", "asked needlessly", "refused", "wrong")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed")
    parser.add_argument("stop", type=int, nargs="?", default=500, help="one past the last seed")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    counts, start = Counter[str](), time.process_time()
    seeds = range(arguments.first, arguments.stop)
    for seed in seeds:
        verdict = judge(seed)
        counts.update({verdict.outcome: 1, "firing": verdict.fires})
        if verdict.outcome in OUTCOMES[2:]:
            print(verdict.outcome, verdict.detail, flush=True)
    print(
        f"{len(seeds)} models, of which {counts['firing']} fire: "
        f"{', '.join(f'{counts[each]} {each}' for each in OUTCOMES)}\n"
        f"{(time.process_time() - start) / max(len(seeds), 1):.3f} s of CPU a model"
    )
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
