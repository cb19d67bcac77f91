"""However data, time and output are written, each figure is right, or a question makes it so."""

import pytest

from tests.settling.survey import judge


@pytest.mark.parametrize(
    "seeds",
    [
        [*range(8), 14, 70, 1064, 20012, 20063],
        pytest.param(
            [*range(15, 60), 2026, 2040, 3030, 3083, 5005, 40091, 40406, 40989, 41668, 45123, 48522],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["few", "many"],
)
def test_never_wrong(seeds):
    """benchmarks/reading_survey.py runs any number."""
    verdicts = [judge(seed) for seed in seeds]
    assert [each.detail for each in verdicts if each.outcome in ("wrong", "refused")] == []
    needless = [each.detail for each in verdicts if each.outcome == "asked needlessly"]
    assert len(needless) <= max(0.02 * len(seeds), 1), needless
    assert all(each.fires for each in verdicts)
    assert sum(each.on_graph for each in verdicts) > len(seeds) / 2
