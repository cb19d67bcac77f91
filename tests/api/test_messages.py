"""In Python a message names keywords, every warning reaches the result, and a doubt is no mere warning."""

import pytest
import torch

import snn_deploy
from snn_deploy.messages.keywords import as_keywords

MODEL = """
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)
    def forward(self, x):
        v = total = 0
        for _ in range(4):
            v = 0.5 * v + 4 * self.layer(x)
            z = (v > 1).float()
            v, total = v * (1 - z), total + z
        return total
"""
X = torch.randn(16, 3, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("use --steps 4.", "use steps=4."),
        ("--steps is 4; add --untrained to run it", "`steps` is 4; add untrained=True to run it"),
        ("give --nir-reset subtract-next or --dt 1e-06", "give nir_reset='subtract-next' or dt=1e-06"),
        ("Use --target onnx, or --max-loss inf.", "Use target='onnx', or max_loss=math.inf."),
        ("as --arg key=value (with --weights FILE)", "as arguments=['key=value'] (with weights=FILE)"),
        ("--mean --std, --sensor 2,34,34", "`mean` `std`, sensor=(2,34,34)"),
        ("in a--b/--c.npz, run `snn-deploy profile --live`", None),
        ("pip install --no-deps --target DIR", None),
    ],
)
def test_flags_become_keywords(flags, keywords):
    assert as_keywords(flags) == as_keywords(keywords or flags) == (keywords or flags)


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "worded.py").write_text(MODEL)
    return f"{tmp_path}/worded.py:Net"


def test_each_caller_gets_its_own_way_out(spec, cli, tmp_path):
    with pytest.raises(snn_deploy.DeployError, match=r"as weights=FILE; .* add untrained=True"):
        snn_deploy.load(spec, X)
    torch.save(X, tmp_path / "x.pt")
    assert "add --untrained" in cli("simulate", spec, "--data", tmp_path / "x.pt").stderr


def test_questions_and_warnings_about_a_checkpoint(spec, tmp_path):
    one, other = ({f"layer.{k}": v for k, v in torch.nn.Linear(3, 2).state_dict().items()} for _ in range(2))
    torch.save({"last": one, "best": other}, path := tmp_path / "two.pt")
    with pytest.raises(snn_deploy.Ambiguous, match="under best: weights_key='best'"):
        snn_deploy.load(spec, X, weights=path)
    torch.save({"model": one, "ema": other}, path)
    graph = snn_deploy.load(spec, X, weights=path)
    for result in (snn_deploy.simulate(graph, X), snn_deploy.profile(graph, X), snn_deploy.check(graph)):
        assert sum("not ema; `weights_key` picks another" in text for text in result.warnings) == 1


def test_a_loader_that_hides_its_sample_axis_is_refused():
    def time_first(items):
        return torch.stack(items).view(4, 4, 3).transpose(0, 1)

    loader = torch.utils.data.DataLoader(list(X.view(4, 4, 3)), batch_size=4, collate_fn=time_first)
    with pytest.raises(snn_deploy.DeployError, match="may give time-first batches"):
        snn_deploy.open_samples(loader)
