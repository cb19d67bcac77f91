"""Whatever the training code has switched on changes no result, and is left as it was."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch

import snn_deploy
from snn_deploy.engine.torch_settings import full_precision
from tests.environment.networks import brute_force, chain, counted, frames, in_own_loop

backends = torch.backends
SWITCHES = (backends, backends.cuda.matmul, backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn)
SWITCHES += (backends.mkldnn, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn)


def precisions():
    """Also under another root, which shows the switches that follow it."""
    root, found = backends.fp32_precision, []
    for backends.fp32_precision in ("tf32", "ieee", root):
        found.append([each.fp32_precision for each in SWITCHES])
    try:
        return found, torch.get_float32_matmul_precision()
    except RuntimeError:  # the two kinds of switch disagree
        return found, None


def settings():
    modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
    return precisions(), modes, torch.get_default_device(), torch.get_default_dtype()


@contextmanager
def older_switch(precision):
    torch.set_float32_matmul_precision(precision)
    yield
    torch.set_float32_matmul_precision("highest")
    backends.cuda.matmul.fp32_precision = backends.mkldnn.matmul.fp32_precision = "none"


@contextmanager
def newer_switch(holder, precision):
    holder.fp32_precision = precision
    yield
    holder.fp32_precision = "none"


@contextmanager
def by_default(setter, value, usual):
    setter(value)
    yield
    setter(usual)


PRECISIONS = {
    "high": partial(older_switch, "high"),
    "medium": partial(older_switch, "medium"),
    "tf32": partial(newer_switch, backends, "tf32"),
    "ieee": partial(newer_switch, backends, "ieee"),
    "tf32 products": partial(newer_switch, backends.cuda.matmul, "tf32"),
    "bf16 products": partial(newer_switch, backends.mkldnn.matmul, "bf16"),
    "tf32 on CUDA": partial(newer_switch, backends.cudnn, "tf32"),
}
SETTINGS = {
    "inference_mode": torch.inference_mode,
    "no_grad": torch.no_grad,
    "autocast": partial(torch.autocast, "cpu"),
    "device": partial(torch.device, "meta"),
    "default device": partial(by_default, torch.set_default_device, "meta", None),
    "float64": partial(by_default, torch.set_default_dtype, torch.float64, torch.float32),
    **{name: PRECISIONS[name] for name in ("medium", "tf32")},
}


@pytest.mark.parametrize("name", PRECISIONS)
def test_full_precision(name):
    with PRECISIONS[name]():
        before = precisions()
        with full_precision():
            inside = {each.fp32_precision for each in SWITCHES}, torch.get_float32_matmul_precision()
        after = precisions()
    assert inside == ({"ieee"}, "highest")
    assert after == before


@pytest.mark.parametrize("name", SETTINGS)
def test_results_are_the_same(name, tmp_path):
    model, x = chain(), frames()
    model[0].weight.data += 2**-12  # more digits than bfloat16 has
    expected, output = brute_force(model, x), model(x).detach().numpy()
    with SETTINGS[name]():
        before = settings()
        graph = snn_deploy.capture(model, x, temporal=True)
        simulated = snn_deploy.simulate(graph, x).output
        results = [snn_deploy.profile(model, x, temporal=True, live=live) for live in (False, True)]
        snn_deploy.export(graph, x, "nir", tmp_path / "net.nir")
        after = settings()
    assert after == before
    np.testing.assert_array_equal(simulated, output)
    assert [counted(each) for each in results] == [expected] * 2


@pytest.mark.parametrize("name", [name for name in SETTINGS if name != "float64"])
def test_in_the_callers_loop(name):
    model, x = chain(), frames()
    with SETTINGS[name]():
        result = in_own_loop(model, x)
    assert counted(result) == brute_force(model, x)


def test_a_model_that_was_built_under_inference_mode():
    with torch.inference_mode():
        model, x = chain(), frames()
        results = in_own_loop(model, x), snn_deploy.profile(model, x, temporal=True)
    assert [counted(each) for each in results] == [brute_force(chain(), frames())] * 2
