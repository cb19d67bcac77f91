"""Networks drawn at random are each equal to PyTorch on loud samples, or refused. None is wrong."""

import pytest

from tests.frontends.pytorch.survey import judge

# In 1050 and 15060 a spatial axis is as long as time, and 3372 has two compartments over three steps.
# benchmarks/capture_survey.py runs any number.
SEEDS = [*range(40), 1050, 3372, 15060]


@pytest.mark.parametrize(
    "seeds", [SEEDS[-15:], pytest.param(SEEDS, marks=pytest.mark.slow)], ids=["few", "all"]
)
def test_never_wrong(seeds):
    verdicts = [judge(seed) for seed in seeds]
    assert [each.detail for each in verdicts if each.outcome == "wrong"] == []
    assert all(each.outcome == "refused" for each in verdicts if each.steers)
    needless = [each.detail for each in verdicts if each.outcome == "refused" and not each.steers]
    assert len(needless) <= 2, needless
    assert sum(each.fires for each in verdicts) > 0.8 * len(seeds)
