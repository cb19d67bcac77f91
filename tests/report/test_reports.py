import base64
import csv
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from rich.console import Console

from snn_deploy import DeployError, profile
from snn_deploy.report import charts, comparison, figures
from snn_deploy.report.profile import profile_report, write_profile_csv, write_profile_page
from tests.profiler import networks
from tests.support.graphs import Builder, batch_for, shift_network

NAMES = ['=1+"1",/x', "<script>x</script>", "[/bold] $\\oops{$ 層\x01"]


def profiled(graph, **options):
    return profile(graph, (batch_for(graph), np.arange(8) % 3), **options)


def printed(*results, width=160):
    console = Console(width=width)
    with console.capture() as capture:
        console.print(profile_report(*results))
    return capture.get()


@pytest.fixture(scope="module")
def result():
    return profiled(shift_network())


@pytest.fixture(scope="module")
def oddly_named():
    net = Builder((4,))
    x = net.input
    for name in NAMES:
        x = net.neuron(net.linear(x, 4), threshold=0.25, name=name)
    return profiled(net.graph(x), tech="loihi1")


@pytest.fixture(scope="module")
def stored(request):
    return request.config.rootpath / "tests/fixtures/profile_v1.json"


def keys(value, path=""):
    if isinstance(value, list):
        return keys(value[0], path) if value else set()
    inner = value.items() if isinstance(value, dict) else ()
    return {path}.union(*(keys(each, f"{path}.{key}") for key, each in inner))


def test_the_json_keeps_the_keys_of_version_1(stored):
    assert keys(profiled(networks.events()).to_dict()) >= keys(json.loads(stored.read_text()))


def test_the_summary_says_why_the_conventions_differ(result):
    text = printed(result, None, True, width=80)
    assert all(figures.joules(found.energy_j) in text for found in result.conventions.values())
    assert f"{result.per_sample.ac:,.0f}" in text and "…" not in text
    assert "charging MACs for sums of spikes" in result.difference
    assert "static input layers again" in profiled(networks.pruned()).difference


def test_the_terminal_has_the_other_six_tables_only_with_details(result):
    others = ("Firing\n", "Other actions", "Shifts,", "Stopping early", "As NeuroBench", "Conventions")
    brief, whole = (re.sub(" +\n", "\n", printed(result, None, details)) for details in (False, True))
    assert "Layers, per sample" in brief and "Energy per sample" in brief
    assert re.search(f"Cite +events .*; sop, {figures.joules(result.conventions['sop'].energy_j)}", brief)
    assert [title for title in others if title in whole and title not in brief] == list(others)


def test_scalars_are_flat_floats(result):
    scalars = result.scalars("val/")
    assert all(type(value) is float for value in scalars.values()) and "val/mse" not in scalars
    assert scalars["val/accuracy"] == result.accuracy
    assert scalars["val/conventions/paper/mac"] == result.conventions["paper"].mac
    by_layer = [value for key, value in scalars.items() if re.fullmatch("val/layers/.*/energy_j", key)]
    assert sum(by_layer) / scalars["val/energy_j"] == pytest.approx(1)
    firing = next(layer for layer in result.layers if layer.neurons)
    assert scalars[f"val/layers/{firing.name}/firing_rate"] == firing.firing_rate > 0


def test_no_bar_is_empty_and_the_colour_bar_has_a_label(result):
    bars = charts.energy_by_layer(result).patches
    assert len({bar.get_facecolor() for bar in bars}) == 2 and all(bar.get_width() > 0 for bar in bars)
    assert charts.firing_map(result).figure.axes[1].get_ylabel() == "Firing rate"


@pytest.mark.parametrize(
    ("value", "text"), [(0, "0 J"), (3.75e-4, "375 µJ"), (9.99999e-4, "1 mJ"), (2, "2 J")]
)
def test_joules(value, text):
    assert figures.joules(value) == text


def test_csv_rows_add_up_to_the_total(result, tmp_path):
    write_profile_csv(result, tmp_path / "layers.csv")
    rows = list(csv.DictReader((tmp_path / "layers.csv").read_text("utf-8").splitlines()))
    assert sum(float(row["ac"]) for row in rows) == result.per_sample.ac
    assert sum(float(row["energy_j"]) for row in rows) / result.per_sample.energy_j == pytest.approx(1)


def test_layer_names_stay_text(oddly_named, tmp_path):
    write_profile_csv(oddly_named, tmp_path / "layers.csv")
    rows = csv.DictReader((tmp_path / "layers.csv").read_text("utf-8").splitlines())
    assert [row["name"] for row in rows if row["kind"] == "neuron"] == ["'" + NAMES[0], *NAMES[1:]]
    assert "[/bold]" in printed(oddly_named)
    write_profile_page(oddly_named, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "<script" not in page and "&lt;script&gt;" in page
    drawn = [ElementTree.fromstring(base64.b64decode(svg)) for svg in re.findall('base64,(.*?)"', page)]
    assert len(drawn) == 4 and NAMES[1] in "".join(drawn[0].itertext())
    assert all(link.startswith("data:") for link in re.findall('(?:src|href)="(.*?)"', page))


def test_a_page_for_one_silent_unlabelled_step(tmp_path):
    net = Builder((2,), steps=1, events=True)
    result = profile(net.graph(net.linear(net.input, 2)), np.zeros((1, 1, 2), np.float32))
    write_profile_page(result, tmp_path / "page.html")
    assert result.firing_rate is None and "0 J" in (tmp_path / "page.html").read_text("utf-8")
    assert "0 AC, 0 MAC" in printed(result) and json.dumps(result.to_dict(), allow_nan=False)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_draws_its_charts_in_a_browser(result, tmp_path):
    write_profile_page(result, tmp_path / "page.html")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --window-size=1200,1200 --enable-logging=stderr"
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    places = [f"--user-data-dir={tmp_path / 'browser'}", f"--screenshot={tmp_path / 'page.png'}"]
    command = ["chromium", *flags.split(), *places, (tmp_path / "page.html").as_uri()]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert "Content Security Policy" not in run.stderr  # which forbids, and reports, any request
    pixels = np.asarray(Image.open(tmp_path / "page.png").convert("RGB"))
    acs, spikes = ((pixels == colour).all(2) for colour in ((0x25, 0x63, 0xA8), (0x1B, 0x78, 0x37)))
    assert min(acs[300:800, :600].sum(), spikes[750:, 600:].sum()) > 100 and not acs[:, 600:].any()


def test_comparing_shows_the_change_by_layer(result, tmp_path):
    earlier = profiled(shift_network(shifts=1))
    (tmp_path / "earlier.json").write_text(json.dumps(earlier.to_dict()), encoding="utf-8-sig")
    change = comparison.compare(comparison.read_earlier(tmp_path / "earlier.json"), result)
    verdicts = {row[0]: row[-1] for row in comparison.comparison_grid(change).rows}
    growth = result.per_sample.energy_j / earlier.per_sample.energy_j - 1
    assert (verdicts["conv"], verdicts["conv#3"], verdicts["Total"]) == ("+0.0%", "new", f"{growth:+.1%}")
    assert not change.warnings and "\nChange from the earlier run" in printed(result, change)
    assert comparison.comparison_grid(change).columns[-1] == "Change"
    write_profile_page(result, tmp_path / "page.html", change=replace(change, warnings=["Other costs."]))
    page = (tmp_path / "page.html").read_text("utf-8")
    assert all(text in page for text in ("Change from the earlier run", f"{growth:+.1%}", "Other costs."))


def test_comparing_across_rules_warns(oddly_named, stored):
    later = replace(oddly_named, convention="paper", layers=[])
    change = comparison.compare(comparison.read_earlier(stored), later)
    assert ["convention events" in change.warnings[0], "45nm-fp32" in change.warnings[1]] == [True, True]
    assert "removed" in printed(oddly_named, change)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"{}",
        b"[" * 100_000,
        b'{"schema_version": 2}',
        b'{"schema_version": 1, "lay',
        "{}".encode("utf-16"),
    ],
    ids=["empty", "bare", "nested", "newer", "truncated", "utf-16"],
)
def test_a_bad_earlier_file(tmp_path, content):
    (tmp_path / "earlier.json").write_bytes(content)
    with pytest.raises(DeployError, match=r"cannot compare with .*earlier\.json"):
        comparison.read_earlier(tmp_path / "earlier.json")
