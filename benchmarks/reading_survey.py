"""Draw how data, time, output and labels are written, and judge accuracy, T and counts against the truth.

python benchmarks/reading_survey.py FIRST STOP [--log FILE]
"""

import argparse
import json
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
    parser.add_argument("--log", type=Path, help="gains a line a seed; the seeds in it are not run again")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    log: Path | None = arguments.log
    lines = log.read_text().splitlines() if log and log.exists() else []
    known = {row["seed"]: row for row in map(json.loads, lines)}
    counts, seconds = Counter[str](), 0.0
    seeds = range(arguments.first, arguments.stop)
    for seed in seeds:
        if (row := known.get(seed)) is None:
            start = time.process_time()
            row = {"seed": seed, **judge(seed)._asdict(), "seconds": time.process_time() - start}
            if log:
                with log.open("a") as file:
                    print(json.dumps(row), file=file)
        counts.update({row["outcome"]: 1, "firing": row["fires"], "graph": row["on_graph"]})
        seconds += row["seconds"]
        if row["outcome"] in OUTCOMES[2:]:
            print(row["outcome"], row["detail"], flush=True)
    print(
        f"{len(seeds)} models, of which {counts['firing']} fire and {counts['graph']} count on a graph: "
        f"{', '.join(f'{counts[each]} {each}' for each in OUTCOMES)}\n"
        f"{seconds / max(len(seeds), 1):.3f} s of CPU a model"
    )
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
