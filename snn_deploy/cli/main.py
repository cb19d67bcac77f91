"""The entry point: commands, logging and exit codes."""

import logging
import os
import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from snn_deploy.cli.attack import attack
from snn_deploy.cli.check import check
from snn_deploy.cli.command import Command, with_groups
from snn_deploy.cli.demo import demo
from snn_deploy.cli.export import export
from snn_deploy.cli.profile import profile
from snn_deploy.cli.simulate import simulate
from snn_deploy.cli.sweep import sweep
from snn_deploy.cli.table import table
from snn_deploy.cli.target_options import TargetCommand
from snn_deploy.cli.train import train
from snn_deploy.cli.tune import TuneCommand, tune
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.progress import log, stderr

INTERRUPTED = 130

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (demo, check, profile, sweep, table, export, simulate, tune, train, attack):
    takes_a_target = command in (check, profile, sweep, export, simulate, attack)
    kind = TuneCommand if command is tune else TargetCommand if takes_a_target else Command
    app.command(cls=kind)(with_groups(command))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"snn-deploy {version('snn-deploy')}")
        raise typer.Exit


@app.callback()
def start(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Export, simulate and profile spiking networks trained in PyTorch.

    Start with check on a model of your own, or with demo if you have none at hand:

    \b
      snn-deploy check model.py:Net --weights best.pth --data test.npz
      snn-deploy demo
    """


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
        app(prog_name="snn-deploy")
    except DeployError as error:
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
