"""The names of the installed targets. The command line lists them, and must not wait for torch."""

from importlib.metadata import entry_points

ENTRY_POINTS = "snn_deploy.targets"


def target_names() -> list[str]:
    return sorted(entry_points(group=ENTRY_POINTS).names)
