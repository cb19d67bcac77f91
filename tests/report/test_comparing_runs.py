"""Means over seeds, columns, attacks and figures in `table`."""

import csv
import json
import shutil
import subprocess

import numpy as np
import pytest
from torch import nn

from snn_deploy import DeployError, attack, profile, table
from snn_deploy.report import run_charts
from snn_deploy.report.comparison import compare
from snn_deploy.report.groups import grouped
from snn_deploy.report.stored import as_stored
from tests.support.models import Classifier, Lif, exact, images

X = images(8, samples=24)
NAMES = ["=cmd|' /C'!A0", "_$x^$ & 100%", "\\end{table}\n<b>"]


def network(seed):
    model = exact(Classifier(nn.Linear(8, 6), Lif(), nn.Linear(6, 6), Lif(), nn.Linear(6, 3)), seed)
    model.layers[-1].bias.data -= model(X).mean(0).detach().mul(8).round() / 8  # so that each class occurs
    return model


def labelled():
    return X, network(0)(X).argmax(1)


@pytest.fixture(scope="module")
def profiles():
    results = [profile(network(seed), labelled()) for seed in range(3)]
    assert all(result.firing_rate > 0 for result in results)
    return results


@pytest.fixture(scope="module")
def attacks():
    effort = {"attacks": "pgd-10,fgsm,pgd-2", "gradients": ["surrogate"], "iterations": 2, "eps": 51 / 255}
    return [attack(network(0), labelled(), seed=seed, **effort) for seed in range(2)]


def rows(runs, **options):
    return list(csv.DictReader(table(runs, format="csv", **options).text.splitlines(keepends=True)))


def saved(result, path, **changed):
    path.write_text(json.dumps(result.to_dict() | changed))
    return path


def charts(runs):
    stored = {name: list(map(as_stored, runs[name])) for name in runs}
    return dict(run_charts.charts_of(grouped(stored, None)))


def test_a_row_is_the_mean_and_the_sample_deviation(cli, profiles, tmp_path):
    for seed, result in enumerate(profiles):
        saved(result, tmp_path / f"s={seed}.json")
    given = ["a=s=0.json,s=1.json,s=2.json", "T=4=s*.json", "s=0.json", "--format", "csv"]
    listed, matched, single = csv.DictReader(cli("table", *given, cwd=tmp_path).stdout.splitlines())
    energies = np.array([result.per_sample.energy_j for result in profiles])
    assert float(listed["Energy (J)"]) / energies.mean() == pytest.approx(1)
    assert float(listed["Energy std (J)"]) / energies.std(ddof=1) == pytest.approx(1)
    assert matched == listed | {"Run": "T=4"}
    assert (single["Run"], single["Energy std (J)"], single["Runs"]) == ("s=0", "", "1")
    percents = np.array([100 * result.accuracy for result in profiles])
    assert f"| {percents.mean():.2f} ± {percents.std(ddof=1):.2f} |" in table({"a": profiles}).text


def test_columns_come_in_the_order_asked(profiles, attacks):
    text = table({"a": [profiles[0], attacks[0]]}, columns=["PGD", "firing rate", "clean"], layers=False).text
    assert "| Run | PGD-2 (%) | PGD-10 (%) | Firing rate (%) | Clean (%) |" in text
    with pytest.raises(DeployError, match=r"no column 'speed'; choose from .*energy_j"):
        table({"a": profiles}, columns=["speed"])


def test_attacks_stand_as_in_table_1_of_rte(attacks):
    text = table({"a": attacks}).text
    assert "| Clean (%) | FGSM (%) | PGD-2 (%) | PGD-10 (%) | Worst case (%) |" in text and "51/255" in text
    [row] = rows({"a": attacks})
    assert float(row["PGD-10"]) == pytest.approx(np.mean([each.attacks["pgd-10"] for each in attacks]))
    assert float(row["Worst case"]) <= float(row["PGD-10"]) < float(row["Clean"]) == 1


def test_an_attack_of_the_first_release_opens(request):
    path = request.config.rootpath / "tests/fixtures/attack_v1.json"
    [row] = rows([path])
    assert float(row["PGD-2"]) == json.loads(path.read_text())["attacks"]["pgd"] < float(row["Clean"])


def test_compare_warns_of_another_count_of_static_layers():
    earlier = as_stored(profile(network(0), X, convention="sop"))
    later = profile(network(0), X, convention="sop", static_layers="each-step")
    assert compare(earlier, later).warnings == [
        "The runs differ in their count of static layers: once then, each-step now."
    ]


def test_layers_follow_the_convention_that_is_asked_for(profiles):
    for convention in profiles[0].conventions:
        direct = profile(network(0), labelled(), convention=convention)
        found = rows({"a": profiles[0]}, convention=convention, layers=True)
        by_layer = {layer.name: layer.energy_j for layer in direct.layers if layer.energy_j}
        assert {row["Layer"]: float(row["a (J)"]) for row in found} == by_layer


def test_what_would_give_a_false_mean_is_refused(profiles, attacks, tmp_path):
    wider = saved(attacks[1], tmp_path / "wider.json", settings=attacks[1].settings | {"eps": 0.5})
    with pytest.raises(DeployError, match="differ in their eps"):
        table({"a": [attacks[0], wider]})
    assert "| b | 0.5 |" in table({"a": attacks[0], "b": wider}).text
    with pytest.raises(DeployError, match="one file twice"):
        table({"a": [wider, wider]})
    [row] = rows({"a": [profiles[0], saved(profiles[1], tmp_path / "unlabelled.json", accuracy=None)]})
    assert "Accuracy" not in row


@pytest.mark.parametrize(
    ("changed", "caption", "cell"),
    [
        ({"rates_assumed": True}, "at assumed firing rates", "assumed"),
        ({"precision": "fixed", "target": "c"}, "in c integers", "c integers"),
        ({"static_layers": {"paper": "once"}}, "static layers counted once", "once"),
    ],
)
def test_how_a_run_was_counted_stands_in_the_table(profiles, tmp_path, changed, caption, cell):
    other = saved(profiles[1], tmp_path / "other.json", **changed)
    assert caption in table([other], convention="paper").text
    assert cell in rows([other], convention="paper")[0].values()
    both = table({"a": profiles[0], "b": other}, convention="paper")
    assert f"| b | {cell} |" in both.text and caption not in both.text and len(both.warnings) == 1
    with pytest.raises(DeployError, match="cannot be averaged"):
        table({"a": [profiles[0], other]}, convention="paper")


def test_draws_are_named(profiles, tmp_path):
    drawn = [saved(profiles[seed], tmp_path / f"{seed}.json", draw=f"seed {seed}") for seed in (1, 2)]
    assert [row["Draw"] for row in rows({"a": profiles[0], "b": drawn})] == ["", "seed 1, 2"]
    assert "Draw" not in table({"a": profiles}).text


def test_the_figures_plot_the_runs_in_one_style_each(profiles, attacks):
    drawn = charts({"a": [*profiles[:2], attacks[0]], "b": [profiles[2], attacks[1]]})
    lines = {name: [bars.lines[0] for bars in axes.containers] for name, axes in drawn.items()}
    rates = [[layer.firing_rate for layer in result.layers if layer.neurons] for result in profiles]
    assert list(lines["firing_rate_by_layer"][0].get_ydata()) == pytest.approx(np.mean(rates[:2], 0))
    [point] = lines["accuracy_against_energy"][1].get_xydata()
    assert list(point) == [profiles[2].per_sample.energy_j, profiles[2].accuracy]
    assert lines["clean_against_robust"][0].get_xydata().tolist() == [[1, attacks[0].worst_case]]
    styles = {
        tuple((line.get_color(), line.get_marker()) for line in each) for each in lines.values() if each
    }
    assert len(styles) == 1 and len(set(*styles)) == 2
    *panels, bar = drawn["transferability_kl"].figure.axes
    highest = np.max([each.transferability for each in attacks])
    assert [panel.images[0].get_clim() for panel in panels] == [(0, highest)] * 2
    assert bar.get_ylabel() == "KL divergence"


def test_names_stay_text_in_csv_markdown_and_figures(profiles, attacks, tmp_path):
    runs = {name: [profiles[0], attacks[0]] for name in NAMES}
    assert [row["Run"] for row in rows(runs)] == [f"'{NAMES[0]}", *NAMES[1:]]
    assert f"'{NAMES[0]} (J)" in rows(runs, layers=True)[0]
    shown = table(runs, figures=tmp_path)
    assert r"| \\end{table} \<b\> |" in shown.text and len(shown.figures) == 4
    legend = charts(runs)["clean_against_robust"].figure.legends[0]
    assert [text.get_text() for text in legend.get_texts()][:2] == NAMES[:2]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on PATH")
def test_means_of_odd_names_compile_and_fit_a_page(profiles, attacks, tmp_path):
    text = table({name: [*profiles, *attacks] for name in NAMES}, format="latex").text
    (tmp_path / "paper.tex").write_text(rf"\documentclass{{article}}\begin{{document}}{text}\end{{document}}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120, check=False)
    assert run.returncode == 0 and "Overfull" not in run.stdout, run.stdout
