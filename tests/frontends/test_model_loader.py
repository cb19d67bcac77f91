import argparse
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import prune

import snn_deploy
from snn_deploy.files.user_code import user_error
from snn_deploy.frontends.model_loader import build_model
from snn_deploy.frontends.weights import load_weights
from snn_deploy.messages.errors import DeployError
from snn_deploy.reading import Ambiguous

MODEL = """\
import argparse
from torch import nn
from sibling_of_model import WIDTH
from .sibling_of_model import WIDTH as SAME

argparse.ArgumentParser().parse_args()
print("loading")

class Net(nn.Module):
    def __init__(self, classes=2, **options):
        super().__init__()
        self.fc, self.options = nn.Linear(WIDTH, classes), options

    def forward(self, x):
        return self.fc(x)

def needy(width):
    return Net()

built, number = Net(), 3
"""


class Settings(dict):
    pass


class Hostile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.fixture
def file(tmp_path):
    (folder := tmp_path / "mon modèle").mkdir()
    (folder / "sibling_of_model.py").write_text("WIDTH = 3")
    (folder / "my-model.py").write_text(MODEL, encoding="utf-8-sig", newline="\r\n")
    return folder / "my-model.py"


def network(seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Sequential(nn.Linear(4, 2)))


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def loaded(saved, path, model=None, **options):
    torch.save(saved, path := path / "best.pth", **options)
    load_weights(model := model or network(1), path)
    return model


def assert_trained(model):
    torch.testing.assert_close(list(model.state_dict().values()), list(network(0).state_dict().values()))


def test_a_file_with_siblings_and_arguments(file, capsys, caplog):
    model = build_model(
        f"{file}:Net", ["classes=5", "a=[1, 2.5]", "b=false", "c=lif", "d=x=1", "e=1e-3"], untrained=True
    )
    assert model.fc.weight.shape == (5, 3)
    assert model.options == {"a": [1, 2.5], "b": False, "c": "lif", "d": "x=1", "e": 0.001}
    assert capsys.readouterr().out == ""
    assert "that it was built with" in caplog.text
    assert isinstance(build_model(f"{file}:built", untrained=True), nn.Module)


def test_a_module_and_a_file_inside_a_package(tmp_path, monkeypatch):
    (package := tmp_path / "lab_package" / "nets").mkdir(parents=True)
    (package.parent / "__init__.py").write_text("WIDTH = 6")
    (package / "__init__.py").touch()
    (package / "mlp.py").write_text(
        "import torch\nfrom .. import WIDTH\nnet = lambda: torch.nn.Linear(WIDTH, 1)"
    )
    assert build_model(f"{package}/mlp.py:net", untrained=True).in_features == 6
    monkeypatch.chdir(tmp_path)
    assert build_model("lab_package.nets.mlp:net", untrained=True).in_features == 6


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        (":Nett", [], "has no Nett; it defines Net, needy"),
        ("", [], "write file.py:name"),
        (":number", [], "gives a int"),
        (":needy", [], "--arg key=value"),
        (":built", ["a=1"], "takes no --arg"),
        (":Net", ["classes"], "key=value"),
        (":Net", ["classes=-1"], r"my-model.py, line 12\n    self.fc, self.options ="),
    ],
)
def test_bad_specs(file, name, arguments, message):
    with pytest.raises(DeployError, match=message):
        build_model(f"{file}{name}", arguments, None)


@pytest.mark.parametrize("line", ["def f(:", "import no_such_package", "raise SystemExit(2)"])
def test_errors_on_import_show_the_line(tmp_path, line):
    (tmp_path / "bad.py").write_text(f"\n{line}\n")
    with pytest.raises(DeployError) as error:
        build_model(f"{tmp_path}/bad.py:Net", [], None)
    assert str(error.value).endswith(f"bad.py, line 2\n    {line}")


def test_an_error_in_forward_shows_the_users_line_and_not_torchs(file):
    with pytest.raises(RuntimeError) as error:
        build_model(f"{file}:Net", untrained=True)(torch.ones(9))
    assert user_error(error.value).endswith("my-model.py, line 15\n    return self.fc(x)")


FORMS = {
    "bare": lambda state: state,
    "wrapped": lambda state: {"epoch": 3, "acc": np.float64(0.5), "best": torch.ones(()), "anything": state},
    "parallel and compiled": lambda state: {"net": prefixed("_orig_mod.module.", state)},
    "inner wrapper": lambda state: {key.replace("2.0", "2.module.0"): value for key, value in state.items()},
    "namespace": lambda state: {"args": argparse.Namespace(out=Path("a"), lr=0.1), "model": state},
    "lightning": lambda state: {"state_dict": prefixed("model.", state), "hyper_parameters": Settings(a=1)},
    "with an average": lambda state: {"ema": network(2).state_dict(), "model": state},
    "a list": lambda state: [state, {"state": {0: {"momentum_buffer": torch.ones(3)}}}],
    "measured by thop": lambda state: state | dict.fromkeys(["total_ops", "2.total_params"], torch.ones(1)),
    "twice the same": lambda state: {"last": state, "best": state},
    "old batch norm": lambda state: {key: value for key, value in state.items() if "tracked" not in key},
}


@pytest.mark.parametrize("form", FORMS)
def test_checkpoint_forms(tmp_path, form):
    assert_trained(loaded(FORMS[form](network(0).state_dict()), tmp_path))


def test_the_old_format_saved_on_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
    saved = {"args": argparse.Namespace(a=1), "model": network(0).state_dict()}
    for archive in (False, True):
        assert_trained(loaded(saved, tmp_path, _use_new_zipfile_serialization=archive))
        assert b"cuda:1" in (tmp_path / "best.pth").read_bytes()


def test_safetensors_into_a_wrapped_model(tmp_path):
    safetensors.torch.save_file(network(0).state_dict(), tmp_path / "w.safetensors")
    load_weights(model := nn.DataParallel(network(1)), tmp_path / "w.safetensors")
    assert_trained(model)


def test_pruning_masks_are_applied(tmp_path):
    prune.l1_unstructured((pruned := network(0))[0], "weight", 0.5)
    assert torch.equal(loaded(pruned.state_dict(), tmp_path)[0].weight, pruned[0].weight)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("fresh", [(0,), (1,), (1, 2)])
def test_potentials_of_the_last_batch_are_left_out(tmp_path, fresh, persistent):
    (model := network(1)).register_buffer("mem", torch.zeros(fresh), persistent)
    loaded(network(0).state_dict() | {"mem": torch.ones(64, 2)}, tmp_path, model)
    assert torch.equal(model[0].weight, network(0)[0].weight)
    assert not model.mem.any()


def test_every_misfit_is_listed(tmp_path):
    state = network(0).state_dict() | {"head.weight": torch.ones(1), "0.weight": torch.ones(5, 3)}
    del state["0.bias"]
    with pytest.raises(DeployError) as error:
        loaded(prefixed("module.", state), tmp_path)
    assert str(error.value).splitlines()[1:] == [
        "  1 missing from the file: 0.bias",
        "  1 not in the model: head.weight",
        "  1 of another shape: 0.weight is (5, 3) in the file and (4, 3) in the model",
    ]


def test_nan_weights(tmp_path):
    with pytest.raises(DeployError, match=r"NaN or infinite values in 0\.bias"):
        loaded(network(0).state_dict() | {"0.bias": torch.full((4,), torch.nan)}, tmp_path)


@pytest.mark.parametrize("archive", [False, True])
def test_no_code_in_a_checkpoint_runs(tmp_path, archive):
    for saved in (network(0), Hostile(tmp_path / "touched")):
        with pytest.raises(DeployError, match=r"state_dict\(\)"):
            loaded(saved, tmp_path, _use_new_zipfile_serialization=archive)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("name", ["w.pth", "w.safetensors"])
@pytest.mark.parametrize("keep", [0, 10, 300])
def test_truncated_checkpoints(tmp_path, name, keep):
    save = torch.save if name == "w.pth" else safetensors.torch.save_file
    save(network(0).state_dict(), path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(DeployError, match="cannot read"):
        load_weights(network(1), path)


WAYS_TO_BUILD = """
import pathlib, torch
from torch import nn
FILE = pathlib.Path(__file__).with_name("own.pt")

def plain():
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))

def seeded():
    torch.manual_seed(0)
    return plain()

def loading():
    (model := plain()).load_state_dict(torch.load(FILE))
    return model

def new_head():
    return loading().append(nn.Linear(2, 2))

def trained():
    model = plain()
    model(torch.ones(3)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return model

def by_hand():
    return nn.init.eye_((model := nn.Linear(3, 3, bias=False)).weight) is None or model

def loose():
    (model := nn.Module()).w = torch.randn(3, 3)
    return model

empty, lazy = nn.Flatten, lambda: nn.LazyLinear(2)
built, built_and_loaded = plain(), loading()
"""


@pytest.fixture
def ways(tmp_path):
    (tmp_path / "ways.py").write_text(WAYS_TO_BUILD)
    torch.save(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)).state_dict(), tmp_path / "own.pt")
    with torch.random.fork_rng():
        yield tmp_path / "ways.py"


@pytest.mark.parametrize("name", ["plain", "built", "new_head", "loose", "lazy"])
def test_random_weights_are_refused(ways, name):
    with pytest.raises(DeployError, match=r"random weights.*--weights FILE.*--untrained") as error:
        build_model(f"{ways}:{name}")
    assert name != "new_head" or "weights: 2.weight, 2.bias." in str(error.value)
    assert isinstance(build_model(f"{ways}:{name}", untrained=True), nn.Module)


@pytest.mark.parametrize("name", ["loading", "built_and_loaded", "trained", "by_hand", "empty"])
def test_weights_that_are_not_random_need_no_flag(ways, name, caplog):
    assert isinstance(build_model(f"{ways}:{name}"), nn.Module)
    assert "built with" not in caplog.text


def test_weights_from_a_seed_of_the_models_own_are_the_same_at_each_build(ways, caplog):
    first, second = (build_model(f"{ways}:seeded") for _ in range(2))
    assert torch.equal(first[0].weight, second[0].weight) and "built with" in caplog.text


DRAWING = """
import torch
{seed}
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.order, self.turned, self.example = torch.arange(8), self.weight.t(), torch.rand(1, 8)
        {line}

    def forward(self, x):
        return x[:, self.order] @ self.turned
"""


@pytest.mark.parametrize(
    ("seed", "line", "is_lost"),
    [
        ("", "", False),
        ("", "self.order = torch.randperm(8)", True),
        ("", "del self.order; self.register_buffer('order', torch.randperm(8), persistent=False)", True),
        ("import numpy", "self.order = numpy.random.permutation(8)", True),
        ("", "self.order = torch.randperm(8).tolist()", True),
        ("torch.manual_seed(1)", "self.order = torch.randperm(8)", False),
    ],
)
def test_a_draw_that_no_checkpoint_holds(tmp_path, seed, line, is_lost):
    (path := tmp_path / "drawing.py").write_text(DRAWING.format(seed=seed, line=line))
    trained, x = runpy.run_path(str(path))["Net"](), torch.rand(4, 8)
    torch.save(trained.state_dict(), weights := tmp_path / "drawing.pt")
    model = build_model(f"{path}:Net", weights=weights)
    if is_lost:
        with pytest.raises(DeployError, match="draws order at random"):
            snn_deploy.profile(model, x)
        model = build_model(f"{path}:Net", weights=weights, untrained=True)
    else:
        assert torch.equal(model(x), trained(x))
    assert snn_deploy.profile(model, x, live=True).per_sample.mac == 64


def test_ignored_keys_leave_no_random_weights_unasked(ways):
    own = torch.load(path := ways.with_name("own.pt"))
    torch.save(own | {"aux.weight": torch.ones(1)}, other := ways.with_name("aux.pt"))
    with pytest.raises(DeployError, match="--ignore-keys"):
        build_model(f"{ways}:plain", weights=other)
    assert torch.equal(
        build_model(f"{ways}:plain", weights=other, ignore_keys=["aux"])[1].bias, own["1.bias"]
    )
    with pytest.raises(DeployError, match=r"random weights: 1\.bias\."):
        build_model(f"{ways}:plain", weights=path, ignore_keys=["1.b*"])


SEVERAL = {
    "best": lambda ours, other: {"last": other, "best": ours},
    "student": lambda ours, other: {"teacher": {"state_dict": other}, "student": {"state_dict": ours}},
    "state_dict.b": lambda ours, other: {"state_dict": prefixed("a.", other) | prefixed("b.", ours)},
    "net": lambda ours, other: {"model": other, "net": ours},
    "1": lambda ours, other: [other, ours],
}


@pytest.mark.parametrize("key", SEVERAL)
def test_one_of_several_networks_must_be_named(tmp_path, key):
    with pytest.raises(Ambiguous, match=f"--weights-key {key}"):
        loaded(SEVERAL[key](network(0).state_dict(), network(2).state_dict()), tmp_path)
    load_weights(model := network(1), tmp_path / "best.pth", key)
    assert_trained(model)
    with pytest.raises(DeployError, match="no weights under 'absent'"):
        load_weights(model, tmp_path / "best.pth", "absent")


def test_a_wider_network_in_the_file_is_no_rival(tmp_path):
    wider = network(2).state_dict() | {"0.weight": torch.ones(9, 3)}
    assert_trained(loaded({"teacher": wider, "student": network(0).state_dict()}, tmp_path))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("prefix", ["", "module."])
def test_quantisers_resize_their_buffers_as_they_load(tmp_path, prefix):
    def prepared(seed):
        weight = quantization.default_per_channel_weight_fake_quant
        (model := network(seed)).qconfig = quantization.QConfig(activation=nn.Identity, weight=weight)
        return quantization.prepare_qat(model)

    (trained := prepared(0))(torch.rand(5, 3))
    model = loaded(
        prefixed(prefix, trained.state_dict()) if prefix else trained.state_dict(), tmp_path, prepared(1)
    )
    torch.testing.assert_close(model.state_dict(), trained.state_dict())


def test_a_loader_of_the_models_own_may_rename_keys_but_not_skip_them(tmp_path):
    class Renaming(nn.Sequential):
        def load_state_dict(self, state):
            super().load_state_dict({key.removeprefix("old_"): state[key] for key in state}, strict=False)

    assert_trained(loaded(prefixed("old_", network(0).state_dict()), tmp_path, Renaming(*network(1))))
    torch.save(prefixed("other_", network(0).state_dict()), tmp_path / "other.pth")
    assert "0.weight" in load_weights(Renaming(*network(1)), tmp_path / "other.pth")


def with_loader(load):
    class Own(nn.Sequential):
        load_state_dict, threshold = load, 1.0

        def state_dict(self):
            return super().state_dict()

    return Own(*network(1))


def with_its_threshold(model, saved):
    model.threshold = saved.pop("threshold", 1.0)
    nn.Module.load_state_dict(model, saved.get("state_dict", saved))


def test_a_loader_of_the_models_own_reads_what_lies_beside_the_weights(tmp_path):
    saved = {"state_dict": network(0).state_dict(), "threshold": 0.5}
    assert_trained(model := loaded(saved, tmp_path, with_loader(with_its_threshold)))
    assert model.threshold == 0.5
    saved["state_dict"]["0.bias"][0] = torch.nan
    with pytest.raises(DeployError, match="NaN"):
        loaded(saved, tmp_path, with_loader(with_its_threshold))


OWN_FORMS = {
    "the average": (
        lambda state: {"model": network(2).state_dict(), "ema": state},
        lambda saved: saved.get("ema", saved),
    ),
    "a list": (lambda state: [*state.values()], lambda saved: dict(zip(network(0).state_dict(), saved))),  # noqa: B905
    "arrays": (
        lambda state: {key: x.numpy() for key, x in state.items()},
        lambda saved: {key: torch.tensor(x) for key, x in saved.items()},
    ),
    "sparse": (
        lambda state: {"model": {key: x.to_sparse_csr() if x.ndim > 1 else x for key, x in state.items()}},
        lambda saved: {key: x.to_dense() for key, x in saved.items()},
    ),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("form", OWN_FORMS)
def test_a_file_that_only_the_models_loader_understands(tmp_path, form):
    write, read = OWN_FORMS[form]
    model = with_loader(lambda model, saved: nn.Module.load_state_dict(model, read(saved)))
    assert_trained(loaded(write(network(0).state_dict()), tmp_path, model))


def test_a_lenient_loader_that_changes_every_weight_still_gets_them(tmp_path):
    def negating(model, saved):
        nn.Module.load_state_dict(model, saved, strict=False)
        for weight in model.parameters():
            weight.data.neg_()

    model = loaded({"model": network(0).state_dict()}, tmp_path, with_loader(negating))
    assert torch.equal(model[0].weight, -network(0)[0].weight)


def test_a_damaged_tensor_fails_its_checksum(tmp_path):
    torch.save(network(0).state_dict(), path := tmp_path / "w.pth")
    weights = network(0)[0].weight.detach().numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, bytes(len(weights))))
    with pytest.raises(DeployError, match="fails its checksum"):
        load_weights(network(1), path)
