"""The flags that targets declare. They are looked up only for `--help`, or for a flag that we do not know."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import redirect_stdout, suppress
from typing import Annotated, Any

import typer

from snn_deploy.cli.command import Command
from snn_deploy.cli.config import Config, values_of
from snn_deploy.messages.errors import DeployError
from snn_deploy.plugins.options import Option, flag_of
from snn_deploy.plugins.registry import (
    loading,
    options_by_target,
    options_of,
    refuse_taken_names,
    target_names,
)

TARGETS = "Targets"
TIME_STEP = "dt"  # the one flag that is ours and a target's too: it reads a NIR model, and writes one


class TargetCommand(Command):
    """Its function gets the chosen target's options as keywords, and any that were given for another."""

    also_ours: tuple[str, ...] = ()  # options of a target that the command's own flag stands for

    def parse_words(self, ctx: Any, args: list[str], configs: list[Config]) -> Any:
        flags = {flag for each in self.params for flag in (*each.opts, *each.secondary_opts)}
        taken = {flag.lstrip("-").replace("-", "_") for flag in (*flags, *ctx.help_option_names)}
        taken |= {each.name for each in self.params if each.name}
        asked = {word.partition("=")[0] for word in args if word.startswith("--") or word == "-h"}
        target = _chosen(args)
        with redirect_stdout(sys.stderr):  # a plug-in may print as it is imported
            if target:
                refuse_taken_names(target, taken - {TIME_STEP, *self.also_ours})
            added = [] if asked <= flags and not (configs and target) else list(target_flags(taken, target))
        # One file may serve several targets, so it is no error if it sets another's options.
        own = [each for each in added if target and each.name in options_of(target)]
        args = [*(word for config in configs for word in config.words(own)), *args]
        self.params = [*self.params, *added]
        rest = super().parse_words(ctx, args, configs)
        values = {each.name: ctx.params.pop(each.name) for each in added}
        if target and TIME_STEP in options_of(target):
            values[TIME_STEP] = ctx.params[TIME_STEP]
        ctx.obj = {name: value for name, value in values.items() if value not in (None, ())}
        return rest


def target_flags(taken: Collection[str], chosen: str | None = None) -> Iterator[Any]:
    """One for each name that is not `taken`. Where targets share a name, `chosen` gives the type."""
    owners_by_name: dict[str, dict[str, Option]] = defaultdict(dict)
    for target, options in options_by_target().items():
        for name in sorted(options.keys() - taken):
            owners_by_name[name][target] = options[name]
    for owners in owners_by_name.values():
        if chosen in owners:
            yield _flag(owners, chosen)
            continue
        with suppress(DeployError):  # another target's type that no flag can have
            yield _flag(owners, next(iter(owners)))


def _flag(owners: dict[str, Option], target: str) -> Any:
    """Typer makes a flag only from a function's signature. None stands for a flag that was not given."""
    option, flag = owners[target], flag_of(owners[target].name)
    may_be_switched_off = option.field.annotation in (bool, bool | None) and not option.is_switch
    spelling = f"{flag}/--no-{flag[2:]}" if may_be_switched_off else flag
    settings = typer.Option(spelling, metavar=option.field.title, help=_help(owners), rich_help_panel=TARGETS)

    def function() -> None: ...

    with loading(target):
        hint = Annotated[option.field.annotation, settings]  # type: ignore[name-defined]
        parameter = inspect.Parameter(
            option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint
        )
        function.__signature__ = inspect.Signature([parameter])  # type: ignore[attr-defined]
        function.__annotations__ = {option.name: hint}
        app = typer.Typer(add_completion=False)
        app.command()(function)
        return typer.main.get_command(app).params[0]


def _help(owners: dict[str, Option]) -> str:
    targets_by_text = defaultdict(list)
    for target, option in owners.items():
        has_default = option.field.default is not None and not option.is_switch
        default = f" By default {option.field.default}." if has_default else ""
        targets_by_text[f"{option.field.description or ''}{default}"].append(target)
    return " ".join(f"{text} For {', '.join(targets)}." for text, targets in targets_by_text.items())


def _chosen(args: list[str]) -> str | None:
    """The installed target that `args` name, found before they can be parsed."""
    named = values_of(("--target", "--backend"), args)
    return named[-1] if named and named[-1] in target_names() else None
