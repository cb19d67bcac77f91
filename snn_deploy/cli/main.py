"""The entry point: commands, logging and exit codes."""

import logging
import os
import signal
import sys
from contextlib import ExitStack, redirect_stdout
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from snn_deploy import doubts
from snn_deploy.cli.attack import attack
from snn_deploy.cli.check import check
from snn_deploy.cli.demo import demo
from snn_deploy.cli.export import export
from snn_deploy.cli.options import with_groups
from snn_deploy.cli.output import reserve_stdout, show_warnings
from snn_deploy.cli.profile import profile
from snn_deploy.cli.simulate import simulate
from snn_deploy.cli.table import table
from snn_deploy.cli.train import train
from snn_deploy.errors import DeployError
from snn_deploy.progress import log, stderr

INTERRUPTED = 130


class _PlainSwitches:
    """Typer's help shows a switch as <bool>, as if it took a value."""

    def get_params(self, ctx: Any) -> Any:
        parameters = super().get_params(ctx)  # type: ignore[misc]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return parameters


class _Command(_PlainSwitches, TyperCommand): ...


class _Commands(_PlainSwitches, TyperGroup): ...


app = typer.Typer(cls=_Commands, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (demo, check, profile, table, export, simulate, train, attack):
    app.command(cls=_Command)(with_groups(command))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"snn-deploy {version('snn-deploy')}")
        raise typer.Exit


@app.callback()
def start(
    context: typer.Context,
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Export, simulate and profile spiking networks trained in PyTorch."""
    if "--help" in sys.argv:
        return
    stack = context.with_resource(ExitStack())
    if sys.stdout is None:
        raise DeployError("cannot write the result to stdout: it is closed")
    reserve_stdout(sys.stdout)
    stack.enter_context(redirect_stdout(sys.stderr))
    stack.enter_context(doubts.collecting())
    if "WORLD_SIZE" in os.environ:
        from snn_deploy.distributed import process_group

        stack.enter_context(process_group())


def _stop_cleanly_on_signals() -> None:
    """As Ctrl-C does, so that workers and drafts are cleaned up. Under nohup, SIGHUP stays ignored."""
    for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


def main() -> None:
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    log.propagate = False
    _stop_cleanly_on_signals()
    try:
        with doubts.collecting() as warnings, doubts.holding_back():
            app(prog_name="snn-deploy")
    except DeployError as error:
        show_warnings(warnings)
        stderr.print(f"error: {error}")
        sys.exit(error.exit_code)
    except MemoryError:
        stderr.print("error: out of memory; try a smaller --batch-size")
        sys.exit(1)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        stderr.print(f"error: {place}{error.strerror or error}")
        sys.exit(1)
    except SystemExit as stop:
        if stop.code == INTERRUPTED:
            stderr.print("error: interrupted")
        raise
