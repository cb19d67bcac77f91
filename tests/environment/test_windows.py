"""What Windows does otherwise, as far as any machine can show it."""

import os
import shutil
import sys
from importlib.resources import files
from io import BytesIO, TextIOWrapper
from types import SimpleNamespace

import pytest

from snn_deploy.cli import output
from snn_exporters.c import host


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("utf-8", "层: 3 ± 1 µJ"),
        ("cp936", "层: 3 ± 1 uJ"),
        ("cp1252", "\\u5c42: 3 ± 1 µJ"),
        ("ascii", "\\u5c42: 3 +- 1 uJ"),
    ],
)
def test_output_survives_a_code_page(page, expected, monkeypatch):
    monkeypatch.setattr(sys, "stdout", TextIOWrapper(written := BytesIO(), page))
    with output.reserved_stdout():
        output.print_text("层: 3 ± 1 µJ")
    assert written.getvalue().decode(page) == expected


@pytest.mark.slow
def test_a_piped_profile(cli_process):
    demo = files("snn_deploy") / "demo_files"
    arguments = "profile", demo / "demo.safetensors", "--data", demo / "images.npz", "--limit=2"
    run = cli_process(*arguments, env=os.environ | {"PYTHONIOENCODING": "cp932"}, encoding="cp932")
    assert run.returncode == 0, run.stderr
    assert " uJ" in run.stdout


@pytest.mark.parametrize(
    ("command", "flags"),
    [(r"C:\my tools\gcc.exe", []), (r'"C:\my tools\gcc.exe" -IC:\lib -g', [r"-IC:\lib", "-g"])],
)
def test_a_compiler_with_backslashes(command, flags, monkeypatch):
    monkeypatch.setattr(host, "os", SimpleNamespace(name="nt", environ={"CC": command}))
    monkeypatch.setattr(shutil, "which", {r"C:\my tools\gcc.exe": sys.executable}.get)
    assert host.compiler() == [sys.executable, *flags]
