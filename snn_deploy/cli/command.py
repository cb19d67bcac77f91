"""What every command shares: its flags come from its function's signature, and it runs in one setting."""

import inspect
import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from snn_deploy.cli.config import Config, read_config, values_of
from snn_deploy.cli.options import option
from snn_deploy.cli.output import invocation, reserved_stdout
from snn_deploy.messages import diagnostics
from snn_deploy.messages.keywords import on_the_command_line
from snn_deploy.messages.progress import log

ConfigFiles = Annotated[
    list[Path] | None, option("FILE", "Read flags from this TOML file. Those that you type override it.")
]


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> Any:
        commands = ctx.parent.command.commands
        configs = [read_config(Path(file), ctx.info_name, commands) for file in values_of(["--config"], args)]
        data = [
            *(each.values["data"] for each in configs if "data" in each.values),
            *values_of(["--data"], args),
        ]
        configs = [each.under(data[-1]) for each in configs] if data else configs
        ctx.default_map = {
            key: value for each in configs for key, value in each.arguments(self.params).items()
        }
        ctx.meta["typed"], ctx.meta["configs"] = list(args), configs
        words = [word for config in configs for word in config.words(self.params)]
        return self.parse_words(ctx, [*words, *args], configs)

    def parse_words(self, ctx: Any, args: list[str], configs: list[Config]) -> Any:
        """`args` begin with what the `configs` say of this command's own flags."""
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        """Warnings are printed once, after the result and before any error."""
        invocation.set(ctx)
        with ExitStack() as stack:
            stack.enter_context(on_the_command_line())
            stack.enter_context(reserved_stdout())
            stack.enter_context(diagnostics.holding_back())
            warnings = stack.enter_context(diagnostics.collecting())
            if "WORLD_SIZE" in os.environ:  # else a usage error need not wait for torch
                from snn_deploy.data.distributed import process_group

                stack.enter_context(process_group())
            try:
                return super().invoke(ctx)
            finally:
                for warning in warnings:
                    log.warning("warning: %s", warning)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Under their headings, which Typer shows only in boxes that leave little room for the text."""
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            sections[heading_of(parameter)].append(parameter.get_help_record(ctx))
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records, col_max=22)


def heading_of(parameter: Any) -> str:
    default = "Arguments" if parameter.param_type_name == "argument" else "Options"
    return getattr(parameter, "rich_help_panel", None) or default


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each dataclass parameter as flags, and hand the command the dataclass.

    Its `**options` are the context's `obj`, since Typer passes on only the flags of a signature.
    """
    parameters = inspect.signature(command).parameters.values()
    own = [each for each in parameters if each.kind is not each.VAR_KEYWORD]
    groups: dict[str, Any] = {each.name: each.annotation for each in own if is_dataclass(each.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [
        field.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for parameter in own
        for field in (fields[parameter.name].values() if parameter.name in groups else [parameter])
    ]
    by_name = inspect.Parameter.KEYWORD_ONLY
    flat.append(inspect.Parameter("config", by_name, default=None, annotation=ConfigFiles))
    flat.append(inspect.Parameter("ctx", by_name, annotation=typer.Context))

    @wraps(command)
    def run(ctx: typer.Context, config: object, **values: Any) -> None:
        built = {name: groups[name](**{key: values.pop(key) for key in fields[name]}) for name in groups}
        command(**built, **values, **ctx.obj or {})

    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run
