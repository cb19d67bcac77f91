"""Another package adds a target through its entry point, as docs/architecture.md describes."""

import json
import os
from importlib.resources import files

import numpy as np
import pytest

DEMO = files("snn_deploy") / "demo_files"
VENDOR = """
import onnxruntime
from snn_deploy import ir
from snn_deploy.targets import Blocker, Target, Written
from snn_exporters.onnx import OnnxTarget


class Chip(Target):
    gain = 1

    def blockers(self, graph):
        return []

    def write(self, job, path):
        OnnxTarget().write(job, path)
        return Written(notes=("Not run on silicon.",))

    def run(self, job, path, batches, record):
        session = onnxruntime.InferenceSession(path)
        for batch in batches:
            yield ir.Trace(session.run(None, {"input": batch})[0] * self.gain, {})


class Wrong(Chip):
    gain = 2


class Narrow(Chip):
    def blockers(self, graph):
        return [Blocker(graph.neurons[0].path, "has too many neurons.")]
"""


@pytest.fixture(scope="module")
def export(cli_process, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / "vendor.py").write_text(VENDOR)
    (record := site / "vendor-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: vendor\nVersion: 1\n")
    points = (f"{name.lower()} = vendor:{name}\n" for name in ("Chip", "Wrong", "Narrow"))
    (record / "entry_points.txt").write_text("[snn_deploy.targets]\n" + "".join(points))
    np.save(site / "x.npy", np.load(DEMO / "images.npz")["x"][:4])

    def run(target, path):
        arguments = (DEMO / "demo.safetensors", "--data", site / "x.npy", "--target", target, "-o", path)
        return cli_process("export", *arguments, "--json", env=os.environ | {"PYTHONPATH": str(site)})

    return run


def test_its_export_is_verified_and_written(export, tmp_path):
    done = export("chip", tmp_path / "net.chip")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["verification"]["prediction_agreement"] == 1
    assert "Not run on silicon." in result["notes"]
    assert (tmp_path / "net.chip").stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "code", "message"), [("wrong", 3, "differs in the output"), ("narrow", 1, "too many neurons")]
)
def test_its_faults_and_blockers_stop_the_export(export, tmp_path, target, code, message):
    done = export(target, tmp_path / "net.chip")
    assert (done.returncode, list(tmp_path.iterdir())) == (code, [])
    assert message in done.stderr
