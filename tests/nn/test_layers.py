"""LIF and TemporalShift against loops written from the papers' equations."""

import itertools

import pytest
import torch

from snn_deploy.messages.errors import DeployError
from snn_deploy.nn import LIF, TemporalShift
from snn_deploy.nn.surrogates import SURROGATES


def eighths(*shape):
    return torch.randint(-4, 13, shape, generator=torch.Generator().manual_seed(0)) / 8


def plain_lif(x, decay, threshold, gain, strict, surrogate, width=1, detach_reset=True):
    potential, spikes = 0, []
    for current in x:
        potential = decay * potential + gain * current
        fired = (potential > threshold if strict else potential >= threshold).float()
        slope = SURROGATES[surrogate]((potential.detach() - threshold) / width) / width
        spikes.append(fired + slope * (potential - potential.detach()))
        potential = potential * (1 - (fired if detach_reset else spikes[-1]))
    return torch.stack(spikes)


def test_lif_by_hand():
    currents = torch.tensor([0.5, 0.75, 0.25, 1.5]).view(4, 1, 1)  # the potential ties at step 1
    assert LIF(0.5, 1.0)(currents).flatten().tolist() == [0, 1, 0, 1]
    assert LIF(0.5, 1.0, strict=True)(currents).flatten().tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("surrogate", SURROGATES)
@pytest.mark.parametrize(("steps", "gain", "strict"), [(1, 1, False), (6, 1, False), (6, 0.5, True)])
def test_lif_and_its_gradient_equal_autograd(surrogate, steps, gain, strict):
    x, weights = eighths(steps, 3, 4, 5).requires_grad_(), torch.randn(steps, 3, 4, 5)
    ours = LIF(0.5, 0.5, gain=gain, strict=strict, surrogate=surrogate)(x)
    plain = plain_lif(x, 0.5, 0.5, gain, strict, surrogate)
    assert 0.1 < ours.mean() < 0.9
    assert torch.equal(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(spikes, x, weights) for spikes in (ours, plain)))


@pytest.mark.parametrize("surrogate", SURROGATES)
@pytest.mark.parametrize(("width", "detach_reset"), [(0.5, True), (1, False), (2, False)])
def test_the_surrogates_width_and_the_resets_gradient_equal_autograd(surrogate, width, detach_reset):
    x, weights = eighths(6, 3, 4, 5).requires_grad_(), torch.randn(6, 3, 4, 5)
    ours = LIF(0.5, 0.5, surrogate=surrogate, surrogate_width=width, detach_reset=detach_reset)(x)
    plain = plain_lif(x, 0.5, 0.5, 1, False, surrogate, width, detach_reset)
    usual = LIF(0.5, 0.5, surrogate=surrogate)(x)
    assert torch.equal(ours, usual)
    found, expected, other = (torch.autograd.grad(spikes, x, weights)[0] for spikes in (ours, plain, usual))
    torch.testing.assert_close(found, expected)
    assert not torch.allclose(found, other)


@pytest.mark.parametrize(
    ("surrogate", "width", "slopes"),
    [
        ("rectangular", 2, [0.5, 0.5, 0.5, 0]),  # TS-SNN's Eq. 4 with a = 2
        ("triangle", 0.5, [2, 1, 0, 0]),  # the RTE authors': half-width 0.5, peak 2
    ],
)
def test_the_papers_surrogates_by_hand(surrogate, width, slopes):
    x = torch.tensor([[1, 0.75, 1.5, 2.25]], requires_grad=True)
    LIF(surrogate=surrogate, surrogate_width=width)(x).sum().backward()
    assert x.grad[0].tolist() == slopes


@pytest.mark.parametrize("slope", SURROGATES.values(), ids=SURROGATES)
def test_surrogates_have_unit_height_and_area(slope):
    excess = torch.linspace(-200, 200, 400_001, dtype=torch.float64)
    assert slope(torch.zeros(1)) == 1
    assert torch.trapezoid(slope(excess), excess) == pytest.approx(1, abs=3e-3)


def plain_shift(x, alpha, order, first, second):
    z = torch.zeros_like(x)
    for step, channel in itertools.product(range(len(x)), range(x.shape[2])):
        source = step + {"L": 1, "R": -1, "0": 0}[order[(channel >= first) + (channel >= second)]]
        if 0 <= source < len(x):
            z[step, :, channel] = x[source, :, channel]
    return x + alpha * z


@pytest.mark.parametrize("order", [*map("".join, itertools.permutations("LR0")), "RR0"])
@pytest.mark.parametrize("steps", [1, 4])
def test_shift_and_its_gradients_equal_algorithm_1(order, steps):
    shift = TemporalShift(8, 0.25, order=order, split=(1, 6)).eval()
    x, weights = eighths(steps, 2, 16, 3).requires_grad_(), eighths(steps, 2, 16, 3).flip(2)
    ours, plain = shift(x), plain_shift(x, shift.alpha, order, 2, 12)
    assert torch.equal(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, shift.alpha), weights) for y in (ours, plain)))


def splits_seen(shift):
    x = eighths(3, 2, 4, 8)
    outputs = [shift(x) for _ in range(40)]
    pairs = list(itertools.combinations(range(5), 2))
    return {
        next(pair for pair in pairs if torch.equal(y, plain_shift(x, 0.5, "LR0", *pair))) for y in outputs
    }


def test_training_draws_every_legal_split_and_evaluation_keeps_one():
    torch.manual_seed(0)
    shift = TemporalShift(4)
    assert splits_seen(shift) == {(1, 2), (1, 3), (2, 3)}
    assert splits_seen(shift.eval()) == {(1, 3)}
    assert splits_seen(TemporalShift(4, split=(2, 3), random=False)) == {(2, 3)}


def test_a_training_only_shift_is_absent_in_evaluation():
    shift, x = TemporalShift(4, training_only=True), eighths(3, 2, 4)
    assert not torch.equal(shift(x), x)
    assert torch.equal(shift.eval()(x), x)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: LIF(2.0), "0 to 1"),
        (lambda: LIF(surrogate="step"), "rectangular"),
        (lambda: LIF(surrogate_width=0), "above 0"),
        (lambda: TemporalShift(2), "g1 < g2"),
        (lambda: TemporalShift(8, split=(5, 3)), "g1 < g2"),
        (lambda: TemporalShift(order="LRX"), "LR0"),
    ],
)
def test_bad_arguments(make, cause):
    with pytest.raises(DeployError, match=cause):
        make()
