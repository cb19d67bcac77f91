"""Our `paper` and `neurobench` against the real counters, and against the paper's Table 5."""

import runpy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import snn_deploy

neuron = pytest.importorskip("spikingjelly.activation_based.neuron")
functional = pytest.importorskip("spikingjelly.activation_based.functional")

STEPS = 3


class Net(nn.Module):
    """Its layers take [T * B, ...]. It has spikes, sums of spikes, means of spikes and pruned weights."""

    def __init__(self, events):
        super().__init__()
        self.events = events
        self.stem = nn.Sequential(nn.Conv2d(2, 6, 3, padding=1), nn.BatchNorm2d(6))
        self.branch = nn.Sequential(nn.Conv2d(6, 6, 3, padding=1, groups=2, bias=False), nn.BatchNorm2d(6))
        self.after_sum = nn.Conv2d(6, 8, 3, stride=2, padding=1)
        self.after_max = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(8, 8, 1))
        self.after_mean = nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(8, 12))
        self.head = nn.Linear(12, 4)
        self.neurons = nn.ModuleList(neuron.IFNode(v_threshold=0.75, step_mode="m") for _ in range(5))
        for values in self.parameters():
            values.data = torch.randint(-3, 6, values.shape) / 8 if values.ndim > 1 else values * 0 + 0.25
        for norm in (self.stem[1], self.branch[1]):
            norm.eps = 2**-10
            norm.running_var -= norm.eps

    def fire(self, index, x):
        return self.neurons[index](x.unflatten(0, (STEPS, -1))).flatten(0, 1)

    def forward(self, x):
        functional.reset_net(self.neurons)
        x = x.transpose(0, 1) if self.events else x.expand(STEPS, *x.shape)
        x = self.fire(0, self.stem(x.flatten(0, 1)))
        x = self.fire(2, self.after_sum(x + self.fire(1, self.branch(x))) - 4)
        x = self.fire(4, self.after_mean(self.fire(3, self.after_max(x) - 0.5)))
        return self.head(x).unflatten(0, (STEPS, -1)).mean(0)


@pytest.fixture(scope="module", params=["images", "spikes", "counts"])
def case(request):
    torch.manual_seed(0)
    model = Net(events=request.param != "images").eval()
    highest = {"images": 8, "spikes": 1, "counts": 2}[request.param]
    x = torch.randint(0, highest + 1, (4, STEPS, 2, 8, 8)).float()
    x = x if model.events else x[:, 0] / 8
    result = snn_deploy.profile(
        snn_deploy.capture(model, x, steps=STEPS, input_kind="spikes" if model.events else None), x
    )
    assert all(0.05 < layer.firing_rate < 0.99 for layer in result.layers if layer.neurons)
    return model, TensorDataset(x, torch.zeros(len(x))), result


def test_paper_equals_syops(case, monkeypatch):
    for name in ("IFNode", "LIFNode", "ParametricLIFNode"):  # syops imports names of an older SpikingJelly
        monkeypatch.setattr(neuron, f"MultiStep{name}", getattr(neuron, name), raising=False)
    syops = pytest.importorskip("syops")
    model, data, result = case
    (dense, ac, mac, _), _ = syops.get_model_complexity_info(
        model, (1,), DataLoader(data, 1), print_per_layer_stat=False, as_strings=False
    )
    ours = result.conventions["paper"]
    assert (result.dense_operations, ours.mac) == (dense, mac)
    assert ours.ac == pytest.approx(ac, abs=1)  # we round each layer to a whole number


def test_neurobench_equals_neurobench(case):
    pytest.importorskip("neurobench")
    from neurobench.benchmarks import Benchmark
    from neurobench.metrics.workload import SynapticOperations
    from neurobench.models import TorchModel

    model, data, result = case
    benchmark = Benchmark(TorchModel(model), DataLoader(data, 1), [], [], [[], [SynapticOperations]])
    theirs, ours = benchmark.run(quiet=True)["SynapticOperations"], result.conventions["neurobench"]
    assert (ours.ac, ours.mac) == (theirs["Effective_ACs"], theirs["Effective_MACs"])


def test_the_first_column_of_table_5(request):
    example = runpy.run_path(str(request.config.rootpath / "examples/table5.py"))
    _, *network, paper_macs, paper_operations = example["TABLE"][0]
    macs, operations = example["count"](*network)
    assert macs == pytest.approx(paper_macs, rel=0.001)
    assert operations == pytest.approx(paper_operations, rel=0.002)
