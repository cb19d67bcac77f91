"""The examples and the README's commands, run as a user would; long ones in a short form."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.in_process import run_script

ROOT = Path(__file__).parents[2]
IMAGES = ROOT / "snn_deploy/demo_files/images.npz"
FASHION = Path("/usr/share/datasets/fashion-mnist")
NEEDS_FASHION = pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")


def printed_by(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


def readme_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    ("script", "arguments", "printed"),
    [
        ("from_snntorch", [], r"snntorch.nir: 100% of the spikes"),
        ("from_spikingjelly", [], r"events +[1-9][\d,]+ ACs"),
        ("event_data", [], r"after step 8: accuracy (8|9|10)\d%"),
        pytest.param("train_demo", [FASHION, "out", "--limit", "64"], "after rte", marks=NEEDS_FASHION),
    ],
    ids=lambda value: value if str(value).isidentifier() else "",
)
def test_example(tmp_path, script, arguments, printed):
    assert re.search(
        printed, printed_by(run_script(ROOT / f"examples/{script}.py", *arguments, cwd=tmp_path))
    )


@pytest.mark.parametrize(
    ("part", "row", "figures"),
    [
        ("shifts", "paper", {"firing_rate_by_layer", "accuracy_against_energy"}),
        pytest.param(
            "methods", "mppd", {"clean_against_robust", "transferability_kl"}, marks=pytest.mark.slow
        ),
    ],
)
def test_the_papers_tables_and_figures(tmp_path, part, row, figures):
    short = ["--only", part, "--seeds", "1", "--limit", "16", "--attacked", "2", "--attacks", "fgsm,pgd-2"]
    done = run_script(ROOT / "examples/compare_runs.py", IMAGES, IMAGES, tmp_path, *short)
    assert f"| {row} |" in printed_by(done) and row in (tmp_path / part / "table.tex").read_text("utf-8")
    assert {path.stem for path in (tmp_path / part).glob("*.pdf")} == figures


@pytest.mark.slow
def test_the_readmes_commands_on_the_hand_written_example(cli, tmp_path):
    shutil.copy(ROOT / "examples/hand_written.py", tmp_path / "model.py")
    assert re.search(r"accuracy [6-9]\d%", printed_by(run_script(tmp_path / "model.py", cwd=tmp_path)))
    (tmp_path / "runs/hand_written.pth").rename(tmp_path / "best.pth")
    np.savez(tmp_path / "test.npz", **{name: values[:8] for name, values in np.load(IMAGES).items()})
    shutil.copy(IMAGES, tmp_path / "train.npz")
    lines = [line for block in readme_blocks("sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("snn-deploy ")]
    assert len(commands) >= 3
    for command in commands:
        shortened = ["--epochs", "2", "--max-loss", "inf"] if command[0] == "tune" else []
        assert printed_by(cli(*command, *shortened, cwd=tmp_path))
    [code] = readme_blocks("python")
    setting = "import numpy, snn_deploy, model; x = numpy.load('test.npz')['x']; model = model.Net()\n"
    (tmp_path / "readme.py").write_text(setting + code)
    assert float(printed_by(run_script(tmp_path / "readme.py", cwd=tmp_path))) > 0


@pytest.mark.parametrize("name", ["support", "reference"])
def test_a_generated_page_is_what_the_code_says(name):
    page = runpy.run_path(str(ROOT / f"docs/{name}.py"))["page"]()
    assert page == (ROOT / f"docs/{name}.md").read_text("utf-8"), f"run python docs/{name}.py"


def test_links_between_the_pages_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE) if anchor else ()
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, f"{page.name} links to {target}#{anchor}"
