"""`sweep`, in Python and as a command."""

import csv
import json
from statistics import mean, stdev

import numpy as np
import pytest
import torch
from torch import nn

from snn_deploy import DeployError, profile, sweep, table
from snn_deploy.api.sweeping import variants_of
from snn_deploy.cli.data_options import DataOptions
from snn_deploy.data import samples
from tests.support.models import Classifier, Lif, exact, images

X, Y = images(8), torch.arange(6) % 3
MODEL = """
import torch
from torch import nn
from tests.support.models import Lif, exact

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.T, self.note = 4, ""
        self.first, self.neurons, self.out = exact(nn.Linear(8, 6)), Lif(), exact(nn.Linear(6, 3))

    def forward(self, x):
        if self.T == 3:
            raise ValueError("no three")
        return self.out(self.neurons(self.first(x).expand(self.T, -1, -1))).mean(0)

class Counted(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        with open("reads.txt", "a") as reads:
            print(index, file=reads)
        return torch.full((8,), index / 40), index % 3
"""
EVENT_MODEL = """
from torch import nn
from tests.support.models import Lif, exact

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.first, self.neurons = 1, exact(nn.Linear(8, 6)), Lif()

    def forward(self, x):
        return self.neurons(self.gain * self.first(x.transpose(0, 1))).mean(0)
"""


def network(steps=4, threshold=1.0):
    return exact(Classifier(nn.Linear(8, 6), Lif(threshold=threshold), nn.Linear(6, 3), steps=steps))


@pytest.fixture
def command(cli, tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    np.savez(tmp_path / "test.npz", x=X, y=Y)
    namespace = {}
    exec(MODEL, namespace)
    torch.save(namespace["Net"]().state_dict(), tmp_path / "net.pt")

    def run(*arguments, name="sweep", data="test.npz"):
        output = ["-o", "runs"] if name == "sweep" else []
        return cli(
            name, "net.py:Net", "--weights", "net.pt", "--data", data, *output, *arguments, cwd=tmp_path
        )

    return run


def test_each_run_is_the_profile_of_a_model_built_so():
    model = network()
    result = sweep(model, X, {"layers.1.threshold": [0.5, 2.0], "steps": [2, 3]}, convention="paper")
    assert len({run.per_sample.spikes for run in result.runs.values()}) == 4 and not result.failed
    for steps, threshold in ((2, 2.0), (3, 0.5)):
        run = result.runs[f"steps={steps} layers.1.threshold={threshold}"]
        assert run.per_sample == profile(network(steps, threshold), X, convention="paper").per_sample
        assert run.timesteps == steps and run.firing_rate > 0
    assert (model.steps, model.layers[1].threshold) == (4, 1.0)


class Draws(nn.Module):
    def forward(self, x):
        return x.roll(int(torch.randint(6, ())), -1)


def test_seeds_are_averaged_and_their_draws_named():
    model = network()
    model.layers.insert(1, Draws())
    model.layers[-1].weight.data[:, :3] = 0
    result = sweep(model, X, {"seed": range(3), "steps": [2, 4]})
    assert {name: len(runs) for name, runs in result.rows.items()} == {"steps=2": 3, "steps=4": 3}
    row = next(csv.DictReader(table(result.rows, format="csv").text.splitlines()))
    counts = [run.per_sample.ac for run in result.rows["steps=2"]]
    assert (float(row["AC"]), float(row["AC std"])) == (mean(counts), stdev(counts)) and stdev(counts) > 0
    assert row["Draw"] == "seed 0, 1, 2"


def test_a_key_that_changes_nothing_is_said_to():
    assert "seed had no effect" in sweep(network(), X, ["seed=1,2"]).warnings[0]


def test_a_failed_run_is_named_and_the_others_are_kept(command, tmp_path):
    done = command("--over", "T=2,3,5", "--json")
    printed, folder = json.loads(done.stdout), tmp_path / "runs"
    assert done.returncode == 1 and "1 of 3 runs failed" in done.stderr
    [failed] = printed["failed"]
    assert failed["name"] == "T=3" and "no three" in failed["error"]
    assert {path.name for path in folder.iterdir()} == {
        *("T=2.json", "T=5.json", "table.md", "table.tex", "table.csv"),
        *("firing_rate_by_layer.pdf", "accuracy_against_energy.pdf"),
    }
    alone = json.loads(command("--set", "T=5", "--json", name="profile").stdout)
    assert json.loads((folder / "T=5.json").read_text("utf-8")) == alone and alone["timesteps"] == 5
    again = command("--over", "T=2")
    assert again.returncode == 0 and "also holds T=5.json" in again.stderr


def test_the_data_is_read_no_more_often_for_more_runs(command, tmp_path):
    def reads(*arguments, **options):
        (tmp_path / "reads.txt").write_text("")
        assert command(*arguments, data="net.py:Counted", **options).returncode == 0
        return len((tmp_path / "reads.txt").read_text().split())

    assert 40 <= reads("--over", "T=2,4,5") <= reads(name="profile")


def test_events_are_binned_once_for_each_number_of_steps(cli, tmp_path, monkeypatch):
    rng, opened, open_data = np.random.default_rng(0), [], DataOptions.open
    for index in range(4):
        np.savez(tmp_path / f"{index}.npz", t=np.sort(rng.integers(0, 9000, 99)), x=rng.integers(0, 8, 99))
    (tmp_path / "events.py").write_text(EVENT_MODEL)
    monkeypatch.setattr(
        DataOptions, "open", lambda data, steps: opened.append(steps) or open_data(data, steps)
    )
    line = "sweep events.py:Net --untrained --data . --sensor 8 --over gain=1,2 --over steps=3,5 -o runs"
    done = cli(*line.split(), cwd=tmp_path)
    assert done.returncode == 0 and opened == [3, 5], done.stderr
    runs = csv.DictReader((tmp_path / "runs/table.csv").read_text("utf-8").splitlines())
    assert [float(run["T"]) for run in runs] == [3, 3, 5, 5]


def test_data_too_large_to_hold_gives_the_same(monkeypatch):
    held = sweep(network(), X, ["steps=2,3"]).runs
    monkeypatch.setattr(samples, "MOST_BYTES_IN_MEMORY", 0)
    for name, run in sweep(network(), X, ["steps=2,3"]).runs.items():
        assert run.per_sample == held[name].per_sample


def test_any_value_names_a_file_of_its_own_in_the_folder(command, tmp_path):
    printed = json.loads(command("--over", "note='../a','../A','..|a'", "--json").stdout)
    paths = [tmp_path / run["path"] for run in printed["runs"]]
    assert len({path.name.lower() for path in paths}) == 3
    assert all(path.resolve().parent == (tmp_path / "runs").resolve() and path.is_file() for path in paths)


def test_a_file_of_the_users_stops_the_sweep_before_it_starts(command, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/table.tex").write_text("mine")
    assert "--force" in command("--over", "T=2").stderr
    assert [path.read_text() for path in (tmp_path / "runs").iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("text", "values"),
    [("a=1, 2,2,", [1, 2]), ("a=(1,2),(2,3)", [(1, 2), (2, 3)]), ("a=soft,0.5", ["soft", 0.5])],
)
def test_values_as_they_are_typed(text, values):
    assert [variant.values["a"] for variant in variants_of([text])] == values


@pytest.mark.parametrize(
    ("over", "message"),
    [
        (["T"], "KEY=VALUES"),
        (["T="], "one value or more"),
        (["T=1", "T=2"], "swept twice"),
        ({"seed": range(10**12)}, "limit is 1,000"),
        ({"seed": [-1]}, "seed must be"),
        ({"missing": [1, 2]}, "2 of 2 runs failed"),
    ],
)
def test_a_bad_request_is_refused(over, message):
    with pytest.raises(DeployError, match=message):
        sweep(network(), X, over)
