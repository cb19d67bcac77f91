"""`snn-deploy table`, the PDF figures, and the view in a notebook."""

import csv
import json
import shutil
import subprocess

import pytest
from torch import nn
from typer.testing import CliRunner

from snn_deploy import DeployError, profile
from snn_deploy.cli.main import app
from snn_deploy.report import figures
from snn_deploy.report.profile import write_figures, write_profile_page
from tests.support.models import Classifier, Lif, exact, images

NAMES = ["a_b&c%", "[x]\\input{y}^~$#|<b>", "=1+é層"]


@pytest.fixture(scope="module")
def results():
    model = Classifier(nn.Linear(8, 6), Lif())
    for name in NAMES:
        model.layers.add_module(name, nn.Linear(6, 6))
    x = images(8)
    return {
        "snn": profile(exact(model), x, step_time="2ms"),
        "live_1": profile(model, x, live=True),
        "ann": profile(exact(model.layers[:1]), x[:4], convention="paper", tech="45nm-int8"),
    }


@pytest.fixture
def table(results, tmp_path):
    def run(*arguments):
        for name, result in results.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(result.to_dict()))
        given = [str(tmp_path / f"{each}.json") if each in results else str(each) for each in arguments]
        return json.loads(CliRunner().invoke(app, ["table", *given, "--json"], catch_exceptions=False).stdout)

    return run


def test_csv_has_the_exact_figures(table, results):
    printed = table("snn", "live_1", "--format", "csv")
    graph, live = csv.DictReader(printed["text"].splitlines())
    assert float(graph["Energy (J)"]) == float(live["Energy (J)"]) == results["snn"].per_sample.energy_j
    assert (graph["Convention"], float(graph["Parameters"]), live["Latency (s)"]) == (
        "events",
        54 + 3 * 42,
        "",
    )
    assert float(graph["Latency (s)"]) == 0.008 and not printed["warnings"]
    assert float(graph["Power (W)"]) * 0.008 / results["snn"].per_sample.energy_j == pytest.approx(1)


def test_runs_that_are_not_comparable(table):
    printed = table("snn", "ann")
    assert "convention events or paper and cost table 45nm-fp32 or 45nm-int8" in printed["text"]
    assert [text.split(":")[0].rpartition("their ")[2] for text in printed["warnings"]] == [
        "convention",
        "number of samples",
        "cost table",
    ]
    assert len(table("snn", "ann", "--convention", "events", "--no-layers")["warnings"]) == 2
    assert "| ann, paper, 45nm-int8 (" in printed["text"]
    assert r"\[x\]\\input{y}^\~\$#\|\<b\>" in printed["text"]


def test_a_run_keeps_its_warnings_and_its_step_time(table, results, tmp_path):
    doubtful = tmp_path / "slow.json"
    doubtful.write_text(json.dumps(results["snn"].to_dict() | {"warnings": ["No neuron."], "step_time_s": 1}))
    assert table("snn", doubtful)["warnings"] == [
        "The runs are not comparable in their step time: snn has 0.002 s, slow has 1 s.",
        "slow: No neuron.",
    ]


def test_a_profile_of_the_first_release_opens(table, request):
    stored = request.config.rootpath / "tests/fixtures/profile_v1.json"
    _, old = csv.DictReader(table("snn", stored, "--format", "csv")["text"].splitlines())
    assert float(old["AC"]) == json.loads(stored.read_text())["per_sample"]["ac"] and old["Parameters"] == ""
    assert "earlier release" in table("snn", stored)["warnings"][-1] and not table(stored)["warnings"]
    with pytest.raises(DeployError, match=r"cannot make a table of .*pyproject"):
        table(request.config.rootpath / "pyproject.toml")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on PATH")
def test_odd_names_compile_in_latex(table, tmp_path):
    text = table("snn", "live_1", "ann", "--format", "latex")["text"]
    (tmp_path / "paper.tex").write_text(rf"\documentclass{{article}}\begin{{document}}{text}\end{{document}}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120, check=False)
    assert run.returncode == 0 and r"a\_b\&c\%" in text, run.stdout


def test_a_live_count_as_figures_a_page_and_in_a_notebook(results, tmp_path):
    write_figures(results["live_1"], tmp_path / "figures")
    written = {path.name: path.read_bytes() for path in (tmp_path / "figures").iterdir()}
    assert written.keys() == {"energy_by_layer.pdf", "firing_rates.pdf"}
    assert all(pdf.startswith(b"%PDF") and b"Type3" not in pdf for pdf in written.values())
    silent = profile(Classifier(nn.Linear(8, 6), Lif(threshold=99)), images(8), live=True)
    write_profile_page(silent, tmp_path / "page.html")
    for page in ((tmp_path / "page.html").read_text("utf-8"), silent._repr_html_()):
        assert "No neuron of layers.1 fired" in page and "the running model" in page
    assert "a_b&amp;c%" in (view := results["snn"]._repr_html_()) and "<b>" not in view


def test_a_layer_that_fires_never_shows_zero():
    assert [figures.percent(rate) for rate in (0, 0.00003, 0.0009, 0.25)] == [
        "0.0%",
        "0.003%",
        "0.1%",
        "25.0%",
    ]
