"""Runs the real `main()`, or a script, as a new process would, and puts back what it changed in this one."""

import contextvars
import os
import runpy
import signal
import sys
import warnings
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from subprocess import CompletedProcess
from unittest.mock import patch

import torch

from snn_deploy.cli.main import main
from snn_deploy.messages.progress import log

NOT_THE_USERS = (
    sys.prefix,
    sys.base_prefix,
    *(str(Path(file).parents[1]) for file in (__file__, torch.__file__)),
)
HIDDEN_BY_DEFAULT = (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning)


def run_in_process(*arguments, cwd=None, env=None):
    return _run(main, ["snn-deploy", *arguments], cwd, env)


def run_script(path, *arguments, cwd=None):
    def start():
        sys.path.insert(0, str(Path(path).parent))
        runpy.run_path(str(path), run_name="__main__")

    return _run(start, [path, *arguments], cwd, None)


def _run(start, arguments, cwd, env):
    """As `subprocess.run` with captured text. An exception that would print a traceback is raised instead.

    What a C library or a child process writes to the real streams is not captured.
    """
    command, stdout, stderr = list(map(str, arguments)), StringIO(), StringIO()
    settings = [
        patch.object(sys, "argv", command),
        patch.dict(os.environ, dict(os.environ if env is None else env), clear=True),
        chdir(cwd or Path.cwd()),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        torch.random.fork_rng(devices=[]),
        _warnings_on_stderr(),
        _own_logger(),
        _own_signal_handlers(),
        _own_imports(),
    ]
    code = 0
    with ExitStack() as stack:
        for setting in settings:
            stack.enter_context(setting)
        try:
            contextvars.Context().run(start)
        except SystemExit as stop:
            code = stop.code or 0
    return CompletedProcess(command, code, stdout.getvalue(), stderr.getvalue())


@contextmanager
def _warnings_on_stderr():
    def show(message, category, filename, lineno, file=None, line=None):
        if not issubclass(category, HIDDEN_BY_DEFAULT):
            sys.stderr.write(warnings.formatwarning(message, category, filename, lineno, line))

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


@contextmanager
def _own_logger():
    level = log.level
    try:
        with patch.multiple(log, handlers=[], propagate=True):
            yield
    finally:
        log.setLevel(level)


@contextmanager
def _own_signal_handlers():
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def _own_imports():
    """The user's files are read anew by each command. Libraries stay: most cannot be imported twice."""
    before = set(sys.modules)
    try:
        with patch.object(sys, "path", list(sys.path)):
            yield
    finally:
        users = [name for name in set(sys.modules) - before if _is_the_users(sys.modules[name])]
        for name in users:
            del sys.modules[name]


def _is_the_users(module):
    members = getattr(module, "__dict__", {})
    places = [members["__file__"]] if members.get("__file__") else members.get("__path__") or []
    return any(Path(place).is_absolute() and not place.startswith(NOT_THE_USERS) for place in places)
