"""Record what the public API gives for several hundred networks, and compare two records.

    python benchmarks/record.py write before.jsonl.gz       # on the commit before a change
    python benchmarks/record.py write after.jsonl.gz --cases 'zoo/*' --probes 'nir*'
    python benchmarks/record.py compare before.jsonl.gz after.jsonl.gz

It records whichever snn_deploy is installed, and takes the networks from the checkout `--models`. Everything
is compared exactly, so both records must come from one machine. Lava is never started.
"""

import argparse
import logging
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir
from fnmatch import fnmatchcase
from functools import cache
from importlib import metadata
from pathlib import Path
from types import ModuleType

from record_file import differences, read_record, record_writer


def write(arguments: argparse.Namespace) -> int:
    checkout = arguments.models.resolve()
    take_tests_from(checkout)
    metadata.entry_points = cache(metadata.entry_points)  # each look-up of a target would read every package
    import torch
    from record_cases import all_cases
    from record_probes import PROBES, observe

    logging.disable(logging.WARNING)  # each result holds its own warnings
    torch.set_num_threads(1)
    data = arguments.data and arguments.data.resolve()
    cases = [case for case in all_cases(checkout, data) if fits(case.name, arguments.cases)]
    probes = [probe for probe in PROBES if fits(probe.name, arguments.probes)]
    seconds = Counter[str]()
    with record_writer(arguments.path, checkout) as add:
        for case in cases:
            due = [probe for probe in probes if probe.is_due(case)]
            if not due:
                continue
            # Relative paths keep the folder's name out of the messages.
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                started = cpu_seconds()
                for name, found in observe(case, due):
                    add(case.name, name, found)
                    spent, started = cpu_seconds() - started, cpu_seconds()
                    seconds.update({name: spent, f"{case.family}/*": spent})
    print("CPU seconds:", ", ".join(f"{name} {spent:.1f}" for name, spent in sorted(seconds.items())))
    return 0


def take_tests_from(checkout: Path) -> None:
    """Only its `tests`: with the checkout on the path, its snn_deploy would be the one recorded."""
    sys.modules["tests"] = ModuleType("tests")
    sys.modules["tests"].__path__ = [str(checkout / "tests")]


def fits(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def cpu_seconds() -> float:
    """With those of the compilers."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def compare(arguments: argparse.Namespace) -> int:
    """The later record may be a slice: what it lacks is not compared."""
    before, after = read_record(arguments.before), read_record(arguments.after)
    changed = Counter[str]()
    for (case, probe), found in after.items():
        if (case, probe) in before:
            by_key = differences(before[case, probe], found)
        else:
            by_key = {"": "is not in the earlier record"}
        lines = [f"{key}: {text}" for key, text in by_key.items() if not fits(key, arguments.ignore)]
        if lines:
            changed[probe] += 1
            print(f"{case}, {probe}", *lines[: arguments.most], sep="\n    ")
        if len(lines) > arguments.most:
            print(f"    and {len(lines) - arguments.most} more")
    print(f"{changed.total()} of {len(after)} entries differ; the earlier record has {len(before)}")
    for probe, count in changed.items():
        print(f"    {probe}: {count}")
    return int(bool(changed) or not after)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)

    writing = commands.add_parser("write", help="make a record")
    writing.set_defaults(run=write)
    writing.add_argument("path", type=Path)
    writing.add_argument("--cases", nargs="+", default=["*"], help="patterns, such as 'zoo/*' 'drawn/1?'")
    writing.add_argument("--probes", nargs="+", default=["*"], help="patterns, such as check 'c-*'")
    writing.add_argument("--models", type=Path, default=Path(__file__).parents[1], help="a checkout")
    writing.add_argument(
        "--data", type=Path, default=os.environ.get("SNN_DEPLOY_TEST_DATA"), help="the tests' reference data"
    )

    comparing = commands.add_parser("compare", help="print each difference, and exit 1 if there is any")
    comparing.set_defaults(run=compare)
    comparing.add_argument("before", type=Path)
    comparing.add_argument("after", type=Path)
    comparing.add_argument("--ignore", nargs="+", default=[], help="patterns of keys, such as 'files/*'")
    comparing.add_argument("--most", type=int, default=8, help="how many keys to print for each entry")

    arguments = parser.parse_args()
    return arguments.run(arguments)


if __name__ == "__main__":
    sys.exit(main())
