"""What the docs promise to programs. `python -m tests.contracts.surface` adds what is new to surface.txt."""

import dataclasses
import inspect
import json
import re
import tempfile
import typing
from functools import cache
from pathlib import Path

import numpy as np
import typer
from typer.testing import CliRunner

import snn_deploy
import snn_energy
from snn_deploy import ir, nn, targets, training
from snn_deploy.api.demonstration import Demonstration, Row
from snn_deploy.cli.main import app
from snn_deploy.cli.target_options import TargetCommand, target_flags
from snn_deploy.nn import zoo
from snn_deploy.plugins.registry import target_names

ROOT = Path(__file__).parents[2]
PINNED = Path(__file__).with_suffix(".txt")
BUILT_BY_USERS = (nn.LIF, nn.TemporalShift, snn_deploy.Events, snn_deploy.Profiler)


def python_names():
    """The reference has all of the first four packages. Of the others, the docs show only a part."""
    for module in (snn_deploy, nn, zoo, training):
        for name in module.__all__:
            yield from described(f"{module.__name__}.{name}", getattr(module, name))
    for module in (ir, targets):
        for name in shown(module.__all__):
            yield f"{module.__name__}.{name}"
    for kind in (targets.Target, targets.Job, targets.Written, targets.Blocker):
        yield from (f"snn_deploy.targets.{kind.__name__}.{member}" for member in shown(members(kind)))
    yield from (
        f"snn_deploy.ir.Graph.{name}" for name in members(ir.Graph) if f"graph.{name}" in code_in_docs()
    )
    yield from (f"snn_deploy.nn.zoo.build(name={name})" for name in zoo.NAMES)
    yield from (f"snn_deploy.nn.zoo.build({name}=)" for name in shown(zoo.Architecture.model_fields))


@cache
def code_in_docs():
    pages = (ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md"))
    pieces = (re.findall(r"```.*?```|`[^`]+`", page.read_text("utf-8"), re.DOTALL) for page in pages)
    return "\n".join(piece for found in pieces for piece in found)


def shown(names):
    return set(names) & set(re.findall(r"\w+", code_in_docs()))


def described(name, value):
    yield name
    if not inspect.isfunction(value) and value not in BUILT_BY_USERS:
        return
    for position, parameter in enumerate(inspect.signature(value).parameters.values()):
        place = f"{position}: " * (parameter.kind is parameter.POSITIONAL_OR_KEYWORD)
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({place}{parameter.name}{default})"
    result = typing.get_type_hints(value).get("return") if inspect.isfunction(value) else None
    if dataclasses.is_dataclass(result) and result is not ir.Graph:
        yield from (f"{name}().{member}" for member in shown(members(result)))


def members(kind):
    names = {*vars(kind), *getattr(kind, "__dataclass_fields__", ())}
    return [name for name in names if not name.startswith("_")]


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        annotations = typing.get_type_hints(command.callback)
        own = (
            target_flags({each.name for each in command.params}) if isinstance(command, TargetCommand) else ()
        )
        for parameter in (*command.params, *own):
            tails = ["", *(f" {choice}" for choice in choices(annotations.get(parameter.name)))]
            spellings = [*parameter.opts, *parameter.secondary_opts]
            yield from (f"snn-deploy {name} {flag}{tail}" for flag in spellings for tail in tails)
    yield from (f"target {name}" for name in target_names())
    yield from (f"cost table {name}" for name in snn_energy.table_names())


def choices(annotation):
    parts = typing.get_args(annotation)
    return parts if typing.get_origin(annotation) is typing.Literal else sum(map(choices, parts), ())


def json_keys(folder):
    data, model = folder / "data.npz", folder / "net.safetensors"
    np.savez(data, x=np.random.default_rng(0).random((20, 1, 12, 12)), y=np.arange(20) % 3)
    commands = [
        ["train", "demo", "--width", "0.25", "--steps", "2", "--epochs", "20", "-o", model],
        ["check", model],
        ["profile", model],
        ["profile", model, "--compare", folder / "profile.json"],
        ["simulate", model, "--precision", "fixed"],
        ["tune", model, "--energy", "1x", "--epochs", "1", "--max-loss", "inf", "-o", folder / "small.pt"],
        ["attack", model, "--iterations", "2", "--queries", "2"],
        *(
            ["export", model, "--target", name, "-o", folder / name]
            for name in ("nir", "onnx", "c", "loihi2")
        ),
    ]
    for command in commands:
        done = CliRunner().invoke(
            app, [*map(str, command), f"--data={data}", "--json"], catch_exceptions=False
        )
        (folder / f"{command[0]}.json").write_text(done.stdout)
        yield from keys(f"{command[0]} --json ", json.loads(done.stdout))
    profile = snn_deploy.profile(snn_deploy.load(model), data)
    row = Row("lava", "fixed", 1, 1, 1)
    yield from keys("demo --json ", Demonstration((row,), row, profile, None).to_dict())


def keys(path, value):
    if isinstance(value, list):
        yield from (key for item in value for key in keys(f"{path}[]", item))
    elif isinstance(value, dict):
        for name, item in value.items():
            yield f"{path}.{name}"
            yield from keys(f"{path}.{name}", item)


def current():
    with tempfile.TemporaryDirectory() as folder:
        return {*python_names(), *flags(), *json_keys(Path(folder))}


def pinned():
    return set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | current())))
