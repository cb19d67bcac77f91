import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from snn_deploy.messages.errors import DeployError
from snn_deploy.targets import Job
from snn_exporters.lava import Loihi2Target
from snn_exporters.lava.fit import DEFAULT_CHIP, load_chip
from snn_exporters.lava.install import LAVA_NC, lava_python
from snn_exporters.lava.supervisor import SCRIPTS
from snn_exporters.loihi.quantise import quantise
from tests.support.graphs import Builder, batch_for, shift_network

FIXTURES = Path(__file__).parents[2] / "fixtures"
HOSTILE = "a/b\"'''\n); import os; os.abort() # <b>层</b> {x} %s"
WITHOUT_US = (
    "import runpy, sys; sys.modules['snn_deploy'] = sys.modules['snn_exporters'] = None;"
    "sys.path.insert(0, '.'); runpy.run_path('run.py', run_name='__main__')"
)


def export(graph, folder, chip=None):
    batch = batch_for(graph)
    job = Job(graph=graph, examples=batch, fixed=quantise(graph, batch))
    return Loihi2Target(chip=chip).write(job, folder), job.fixed


def run_script(folder):
    python, folders = lava_python([LAVA_NC])
    settings = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    return subprocess.run(
        [python, "-c", WITHOUT_US], cwd=folder, env=settings, capture_output=True, text=True, timeout=600
    )


def chip_file(folder, **changes):
    values = load_chip(FIXTURES / "chip_v1.toml").model_dump() | changes
    path = folder / "chip.toml"
    path.write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in values.items()))
    return path


def test_the_script_checks_the_vectors_without_snn_deploy(tmp_path):
    net = Builder(steps=3)
    x = net.neuron(net.conv(net.shift(net.neuron(net.conv(net.input, 4), name=HOSTILE)), 4))
    written, _ = export(net.graph(net.linear(net.recurrent(net.linear(net.flatten(x), 16)), 3)), tmp_path)
    with np.load(tmp_path / "vectors.npz") as stored:
        vectors = dict(stored)
    assert len(np.unique(vectors["outputs"])) > 5
    vectors["outputs"][2, 1, 0] += 1
    np.savez(tmp_path / "vectors.npz", **vectors)
    result = run_script(tmp_path)
    assert (result.returncode, result.stdout) == (3, "3 of 4 samples give the stored outputs\n"), (
        result.stderr
    )
    assert json.loads((tmp_path / "manifest.json").read_text())["neurons"]["layer0"]["path"] == HOSTILE
    assert all("abort" not in (tmp_path / name).read_text() for name in ("run.py", "compat.py", "README.md"))
    assert "nothing here has run on a chip" in written.notes[0]


def test_a_folder_of_version_1_still_runs(tmp_path):
    shutil.copytree(FIXTURES / "loihi2_v1", tmp_path, dirs_exist_ok=True)
    for script in ("run.py", "compat.py"):
        shutil.copy(SCRIPTS / script, tmp_path)
    result = run_script(tmp_path)
    assert (result.returncode, result.stdout) == (0, "4 of 4 samples give the stored outputs\n"), (
        result.stderr
    )


@pytest.mark.parametrize(("steps", "period"), [(1, 1), (3, 4), (4, 4), (5, 8)])
def test_the_reset_period_is_a_power_of_two(steps, period, tmp_path):
    assert export(shift_network(steps, shifts=1), tmp_path)[0].details["steps_per_sample"] == period


def test_the_fit_estimate_against_a_count_by_hand(tmp_path):
    net = Builder((2, 7, 7))
    x = net.neuron(net.conv(net.input, 4, stride=2))
    graph = net.graph(net.neuron(net.conv(net.shift(x), 6, kernel=1, padding=0)))
    chip = chip_file(tmp_path, cores=4, neurons_per_core=20, bytes_per_core=178, longest_delay=2)
    written, network = export(graph, tmp_path / "out", chip)
    first, relay, second = written.details["fit_estimate"]
    used = torch.tensor(network.circuit.populations[0].projections[0].weights != 0).float()
    assert first["synapses"] == F.conv2d(torch.ones(1, 2, 7, 7), used, stride=2, padding=1).sum()
    # A channel is 16 neurons of 8 bytes and a kernel of 18. A 17th neuron brings another kernel: 172 bytes.
    assert (first["neurons"], first["synapse_bytes"], first["cores"]) == (64, 72, 4)
    assert (relay["role"], relay["neurons"], relay["longest_delay"]) == ("relay", 6 * 16, 2)
    assert (second["neurons"], second["cores"]) == (96, 5)
    assert written.details["estimated_cores"] == 4 + relay["cores"] + 5
    assert written.details["estimated_chips"] == -(-written.details["estimated_cores"] // 4)


def test_what_more_chips_would_not_cure_is_said(tmp_path):
    chip = chip_file(tmp_path, bytes_per_core=100, longest_delay=1)
    written, _ = export(shift_network(shifts=1), tmp_path / "out", chip)
    assert written.details["estimated_chips"] is None
    assert any("one neuron of linear needs more" in note for note in written.notes)
    assert any("neuron#2 needs a delay of 2 steps" in note for note in written.notes)


def test_a_chip_file_as_windows_saves_it(tmp_path):
    stored = FIXTURES / "chip_v1.toml"
    (tmp_path / "my chip é.toml").write_text(stored.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_chip(tmp_path / "my chip é.toml") == load_chip(stored)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "cores: field required"),
        (b"cores = ", "not valid TOML"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (b"#" * 100_000, "over 65,536 bytes"),
        (DEFAULT_CHIP.read_text().encode("utf-16"), "save it as UTF-8"),
        (DEFAULT_CHIP.read_bytes().replace(b"cores = 120", b"cores = 0"), "cores: input should be greater"),
        (DEFAULT_CHIP.read_bytes().replace(b"version = 2", b"version = 3"), "version"),
        (DEFAULT_CHIP.read_bytes() + b"core = 3", "core: extra"),
    ],
    ids=range(8),
)
def test_a_bad_chip_file(content, message, tmp_path):
    (tmp_path / "chip.toml").write_bytes(content)
    with pytest.raises(DeployError, match=message):
        load_chip(tmp_path / "chip.toml")
