"""Write reference.md from the commands' own help and the functions' own signatures and docstrings.

python docs/reference.py
"""

import dataclasses
import inspect
import re
import textwrap
import typing
from pathlib import Path

import typer

import snn_deploy
from snn_deploy import nn, training
from snn_deploy.cli.main import app
from snn_deploy.cli.target_options import TARGETS, TargetCommand, target_flags
from snn_deploy.nn import zoo

PAGE = Path(__file__).with_suffix(".md")
OPENING = """# Reference

`python docs/reference.py` writes this page from the code.
[Commands](commands.md) has the exit codes and the JSON.
"""
SHARED = ("Model", "Data", "Event recordings", TARGETS)


def cell(text):
    return " ".join(str(text).split()).replace("|", "\\|")


def option_rows(command, parameters):
    annotations = typing.get_type_hints(command.callback)
    yield from ("| Option | Meaning | Default |", "|---|---|---|")
    for parameter in parameters:
        spelling = ", ".join([*parameter.opts, *parameter.secondary_opts])
        spelling = spelling if spelling.startswith("-") else spelling.upper()
        values = "|".join(choices(annotations.get(parameter.name)))
        default = "" if parameter.default is None or parameter.default is False else f"`{parameter.default}`"
        default = "required" if parameter.required else default
        yield f"| `{cell(f'{spelling} {values}')}` | {cell(parameter.help or '')} | {default} |"


def choices(annotation):
    parts = typing.get_args(annotation)
    return parts if typing.get_origin(annotation) is typing.Literal else sum(map(choices, parts), ())


def panel(parameter):
    return "Model" if parameter.name == "model" else getattr(parameter, "rich_help_panel", None)


def help_paragraph(text):
    """In a command's help, a paragraph that begins with \\b holds examples."""
    marker, _, examples = text.partition("\n")
    return f"```sh\n{textwrap.dedent(examples)}\n```" if marker == "\b" else cell(text)


def commands():
    found = typer.main.get_command(app).commands
    for command in found.values():
        if isinstance(command, TargetCommand):
            command.params = [*command.params, *target_flags({each.name for each in command.params})]
    model_command = found["simulate"]
    shared = {title: [each for each in model_command.params if panel(each) == title] for title in SHARED}
    yield "## Commands"
    for title, parameters in shared.items():
        yield f"### Shared options: {title.lower()}"
        yield "\n".join(option_rows(model_command, parameters))
    for name, command in found.items():
        names = {each.name for each in command.params}
        groups = [title for title in SHARED if names >= {each.name for each in shared[title]}]
        taken = {each.name for title in groups for each in shared[title]}
        yield f"### snn-deploy {name}"
        yield from map(help_paragraph, inspect.cleandoc(command.help).split("\n\n"))
        if groups:
            yield f"Shared options: {', '.join(groups).lower()}."
        yield "\n".join(option_rows(command, [each for each in command.params if each.name not in taken]))


def signature(name, value):
    parameters = inspect.signature(value).parameters.values()
    bare = inspect.Signature(
        [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    )
    return f"{name}{bare}"


def own_doc(value):
    return inspect.cleandoc(value.__doc__ or "")


def described(name, value):
    yield f"### {name}"
    if not (inspect.isclass(value) and issubclass(value, Exception)):
        yield f"`{signature(name.rpartition('.')[2], value)}`"
    yield own_doc(value)
    if inspect.isfunction(value):
        result = typing.get_type_hints(value).get("return")
        if dataclasses.is_dataclass(result) and result.__name__ != "Graph":
            members = [field.name for field in dataclasses.fields(result)]
            members += [key for key, member in vars(result).items() if isinstance(member, property)]
            yield f"The result has {', '.join(f'`{member}`' for member in members)}. {own_doc(result)}"
    elif value is snn_deploy.Profiler:
        yield f"`{signature('result', value.result)}`: {own_doc(value.result)}"


def functions():
    yield "## Python"
    for module in (snn_deploy, nn, zoo, training):
        for name in sorted(module.__all__, key=lambda name: not name.islower()):
            if callable(value := getattr(module, name)):
                yield from described(f"{module.__name__}.{name}", value)


def page():
    return re.sub(r"\n{3,}", "\n\n", "\n\n".join([OPENING, *commands(), *functions()])).rstrip() + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
