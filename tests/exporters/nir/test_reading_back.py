"""An export is judged on its nodes, and is read as its source only while they are unchanged."""

import json
import shutil
from pathlib import Path

import h5py
import nir
import numpy as np
import pytest
import torch
from torch import nn

from snn_deploy import export, ir, profile
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.messages.errors import DeployError
from snn_exporters.nir import NirTarget
from snn_exporters.nir.reader import read_nir
from tests.exporters.networks import CONSTRUCTIONS, FORMULAS, MAPS, assert_same, exported, pool, stack
from tests.exporters.nir.nir_interpreter import run_file
from tests.support.graphs import batch_for, shift_network

TARGET = NirTarget()
FIXTURES = Path(__file__).parents[2] / "fixtures"


def network():
    return stack(MAPS["shift"], CONSTRUCTIONS["subtract"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.nir"


def edit(path, change):
    graph = nir.read(path)
    change(graph)
    nir.write(path, graph)


def stronger_reset(graph):
    [name] = (name for name in graph.nodes if name.startswith("neuron_3_scale"))
    graph.nodes[name].scale *= 3


def other_weights(graph):
    graph.nodes["conv_2"].weight *= -1


def longer_delay(graph):
    [name] = (name for name in graph.nodes if name.startswith("neuron_3_delay"))
    graph.nodes[name].delay *= 2


def open_gates(graph):
    for name in (name for name in graph.nodes if "gate" in name):
        graph.nodes[name].threshold -= 1


@pytest.mark.parametrize("change", [stronger_reset, other_weights, longer_delay, open_gates])
def test_edited_nodes_are_run_and_read_as_they_stand(path, change):
    job, source = exported(TARGET, network(), path)
    edit(path, change)
    expected = job.graph.read_out(run_file(path, job.examples, temporal=False)[0])
    assert not np.array_equal(expected, source.output)
    np.testing.assert_array_equal(next(TARGET.run(job, path, [job.examples], True)).output, expected)
    back = read_nir(path)
    np.testing.assert_array_equal(SequenceEngine(back).trace(job.examples).output, expected)
    assert "has changed since it was exported" in back.warnings[0]


@pytest.mark.parametrize("facts", ["{", json.dumps({"dt": 1, "steps": 1, "latency": 3, "readout": "sum"})])
def test_a_run_heeds_no_metadata(path, facts):
    job, expected = exported(TARGET, network(), path)
    with h5py.File(path, "r+") as file:
        del file["node/metadata"]
        file["node/metadata/snn_deploy"] = facts
    assert_same(next(TARGET.run(job, path, [job.examples], True)), expected)


def test_edited_source_layers_are_not_believed(path):
    job, expected = exported(TARGET, network(), path)
    with h5py.File(path, "r+") as file:
        file["node/metadata/snn_deploy_source/arrays/0"][...] += 1
    back = read_nir(path)
    assert back.warnings
    np.testing.assert_array_equal(SequenceEngine(back).trace(job.examples).output, expected.output)


def test_a_file_that_nir_has_read_and_written_is_unchanged(path):
    exported(TARGET, network(), path)
    edit(path, lambda graph: None)
    assert not read_nir(path).warnings


def padded_pool(net, x):
    return net.conv(pool(net, x, ir.AvgPool, (3, 3), (2, 2), ((1, 1), (1, 2)), 9), 2)


@pytest.mark.parametrize("block", [padded_pool, CONSTRUCTIONS["max of sums"], FORMULAS["integer lif"]])
def test_an_export_counts_as_its_source(path, block):
    job, _ = exported(TARGET, graph := stack(CONSTRUCTIONS["analog shift"], block), path)
    ours, read_back = (profile(each, job.examples).conventions["events"] for each in (graph, read_nir(path)))
    assert ours == read_back


class NormForEachStep(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.hidden = nn.Linear(6, 8), nn.Linear(8, 8)
        self.norms = nn.ModuleList(nn.BatchNorm1d(8) for _ in range(4))
        for norm in self.norms:
            nn.init.uniform_(norm.weight, 1, 3)

    def forward(self, x):
        v = u = total = 0
        for norm in self.norms:
            v = 0.5 * v + self.first(x)
            hidden = (v > 0.5).float()
            u = 0.5 * u + norm(self.hidden(hidden))
            spikes = (u > 0.25).float()
            v, u, total = v * (1 - hidden), u * (1 - spikes), total + spikes
        return total


def test_an_export_gives_no_count_that_differs_from_its_models(path):
    torch.manual_seed(0)
    model, x = NormForEachStep().eval(), torch.randn(8, 6)
    export(model, x, "nir", path)
    ours, read_back = profile(model, x), profile(read_nir(path), x)
    assert ours.counted_on == "model" and ours.per_sample.ac > 0
    assert read_back.conventions == {"events": ours.conventions["events"]} and not read_back.warnings
    with pytest.raises(DeployError, match="does not count as the model"):
        profile(read_nir(path), x, convention="paper")


@pytest.mark.parametrize(("version", "graph"), [(1, shift_network(shifts=1)), (2, network())])
def test_stored_files_open(version, graph):
    back, batch = read_nir(FIXTURES / f"export_v{version}.nir"), batch_for(graph)
    assert not back.warnings
    assert_same(SequenceEngine(back).trace(batch, True), SequenceEngine(graph).trace(batch, True))


def test_a_version_1_file_edited_out_of_step_with_its_metadata_is_refused(path):
    def bias_before_its_time(graph):
        graph.nodes["conv_2"].bias += 0.5

    edit(shutil.copyfile(FIXTURES / "export_v1.nir", path), bias_before_its_time)
    with pytest.raises(DeployError, match="does not fit its own metadata"):
        read_nir(path)
