"""The exported folder, as a firmware engineer meets it."""

import re
import runpy
import subprocess
import sys
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest

import snn_deploy
from snn_deploy import DeployError, ir
from snn_exporters.c import cortex_m4
from tests.exporters.c.building import SANITISED, STRICT, job_for, needs, reference, shell, write_sources
from tests.support import cells
from tests.support.graphs import Builder, batch_for, shift_network

DEMO = files("snn_deploy") / "demo_files"
EXAMPLE = Path(__file__).parents[3] / "examples/braille_on_cortex_m4.py"
NEEDS_EMULATOR = needs("gcc", "make", cortex_m4.COMPILER, cortex_m4.EMULATOR)


@NEEDS_EMULATOR
@pytest.mark.parametrize("precision", [pytest.param("float", marks=pytest.mark.slow), "fixed"])
def test_the_demo_on_this_machine_and_on_a_cortex_m4(precision, tmp_path):
    images = np.load(DEMO / "images.npz")["x"][:4].astype(np.float32) / 255
    graph, folder = snn_deploy.load(str(DEMO / "demo.safetensors")), tmp_path / "net"
    details = snn_deploy.export(graph, images, "c", folder, precision=precision).details
    assert "4 of 4 samples match" in shell("make", folder)
    printed = shell("make cortex-m4", folder)
    assert "4 of 4 samples match" in printed
    assert cortex_m4.instructions(printed) == pytest.approx(details["emulated_instructions"], rel=1e-4)
    counts = snn_deploy.profile(graph, images[:4]).per_sample
    assert 1 < details["emulated_instructions"] / (counts.ac + counts.mac) <= 5

    symbols = [
        line.split() for line in shell("arm-none-eabi-nm -S -t d build/cortex_m4.elf", folder).splitlines()
    ]
    sizes = {symbol[3]: int(symbol[1]) for symbol in symbols if len(symbol) == 4}
    flash = sum(size for name, size in sizes.items() if name.startswith("snn_"))
    assert details["flash_bytes"] == pytest.approx(flash, rel=0.01)
    assert [details["ram_bytes"]] == [size for name, size in sizes.items() if name.startswith("state")]
    assert sum(layer["flash_bytes"] for layer in details["layers"]) == details["flash_bytes"]
    if precision == "fixed":
        assert flash <= 96_000 and details["ram_bytes"] <= 48_000
        assert not re.search(r"\tv[a-z.0-9]*\.f\d\d", shell("arm-none-eabi-objdump -d build/*.elf", folder))


def with_a_copy_and(expression):
    """GCC likes to make the copy into the delay line a call of memmove."""
    net = Builder((40,), events=True)
    late = net.node(ir.Delay, [net.input], steps=1)
    return net.graph(net.linear(net.neuron(cells.elementwise(net, [late], expression)), 3))


@NEEDS_EMULATOR
def test_bare_metal_needs_no_c_library_but_links_one_if_the_compiler_calls_it(tmp_path):
    graph, folder = with_a_copy_and("x + x"), tmp_path / "net"
    assert snn_deploy.export(graph, batch_for(graph), "c", folder).details["emulated_instructions"]
    flags = " ".join(cortex_m4.FLAGS)
    assert not shell(f"{cortex_m4.COMPILER} {flags} -c snn.c && {cortex_m4.SYMBOLS} -u snn.o", folder)
    hosted = flags.replace("-ffreestanding", "")
    assert "memmove" in shell(
        f"{cortex_m4.COMPILER} {hosted} -c snn.c && {cortex_m4.SYMBOLS} -u snn.o", folder
    )
    assert "4 of 4 samples match" in shell(f"make cortex-m4 ARM_CFLAGS='{hosted}'", folder)


@NEEDS_EMULATOR
def test_libm_on_a_cortex_m4(tmp_path):
    graph = with_a_copy_and("tanh(x) + sigmoid(x)")
    export = snn_deploy.export(graph, batch_for(graph), "c", tmp_path / "net")
    if any("install newlib" in note for note in export.notes):
        pytest.skip("needs newlib")
    assert export.details["emulated_instructions"]


def test_the_header_says_what_an_input_is(tmp_path):
    graph = shift_network(events=True)
    write_sources(job_for(graph, batch=np.sign(batch_for(graph)) * 7), tmp_path)
    assert re.search(
        "(?s)model itself is given.*whole numbers.*from 0 to 7", (tmp_path / "snn.h").read_text()
    )


@needs("gcc", "make")
def test_without_a_cross_compiler_and_after_a_build(tmp_path, monkeypatch):
    """Unless it is kept from doing so, GCC 12 at -O2 also drops the call of this network's reshape."""
    monkeypatch.setattr(cortex_m4, "COMPILER", "no-such-compiler")
    graph, folder = cells.with_maximum_over_time(events=True), tmp_path / "net"
    export = snn_deploy.export(graph, batch_for(graph), "c", folder, name="ear")
    assert not export.details["flash_measured"] and export.details["emulated_instructions"] is None
    assert any("no-such-compiler is not installed" in note for note in export.notes)
    shell(f"make CFLAGS='{STRICT} {SANITISED}'", folder)
    snn_deploy.export(graph, batch_for(graph), "c", folder, name="ear", precision="fixed")

    main = folder / "main.c"
    main.write_text(re.sub(r"(outputs\[SAMPLES[^{]*\{\s*)", r"\g<1>1 + ", main.read_text()))
    failed = subprocess.run("make", cwd=folder, capture_output=True, text=True, check=False)
    assert failed.returncode and "3 of 4 samples match" in failed.stdout


@needs("gcc", "clang", "g++")
def test_two_networks_with_hostile_names_link_into_one_cpp_program(tmp_path):
    paths = ['*/ "x\\', "??/", "0", "int", "état\n#error", "a.b", "a_b", "/*"]
    graph = cells.cell_network(cells.refractory, late=True)
    graph = graph.with_nodes(replace(node, path=paths[i % len(paths)]) for i, node in enumerate(graph.nodes))
    codes = [
        write_sources(job_for(graph, kind), tmp_path, name)
        for name, kind in (("eye", "float"), ("ear", "fixed"))
    ]
    (tmp_path / "both.cpp").write_text(f"""
        #include "eye.h"
        #include "ear.h"
        static_assert(sizeof(eye_state) == {codes[0].state_bytes}, "");
        static_assert(sizeof(ear_state) == {codes[1].state_bytes}, "");
        int main() {{ eye_state a; ear_state b; eye_reset(&a); ear_reset(&b); return a.step + b.step; }}
    """)
    for compiler in ("clang", "gcc"):
        shell(f"{compiler} {STRICT} -O2 -c eye.c ear.c", tmp_path)
    assert not re.search(" [bBdDC] ", shell("nm eye.o ear.o", tmp_path)), "there must be no global state"
    shell("g++ -Wall -Wextra -pedantic -Werror both.cpp eye.o ear.o -o both && ./both", tmp_path)
    assert "-ffast-math" in shell("! gcc -ffast-math -fsyntax-only eye.c 2>&1", tmp_path)


def recurrent(steps):
    net = Builder((6,), steps=steps, events=True)
    weights = np.float32([[0.5], [1]])
    x = net.node(ir.Shift, [net.recurrent(net.linear(net.input, 8))], offsets=(-1, 0), weights=weights)
    return net.graph(net.linear(x, 3), readout=ir.Readout.STEPS)


@needs("gcc")
@pytest.mark.parametrize(
    ("exported", "streamed"),
    [(recurrent(4), recurrent(12)), [replace(shift_network(events=True), readout=ir.Readout.STEPS)] * 2],
    ids=["past its steps", "with latency"],
)
def test_step_streams(exported, streamed, tmp_path):
    write_sources(job_for(exported), tmp_path)
    job = job_for(streamed, batch=batch_for(streamed, 1))
    (tmp_path / "stream.c").write_text(f"""
        #include <stdio.h>
        #include "snn.h"
        static const snn_input frames[] = {{ {", ".join(map(str, job.examples.ravel()))} }};
        int main(void) {{
            snn_state state;
            snn_output output[SNN_STEP_OUTPUT_SIZE];
            snn_reset(&state);
            for (int call = 0; call < {streamed.steps} + SNN_LATENCY; call++) {{
                const int ended = call >= {streamed.steps};
                snn_step(&state, ended ? NULL : frames + call * SNN_STEP_INPUT_SIZE, output);
                for (int i = 0; i < SNN_STEP_OUTPUT_SIZE; i++) printf("%.9g ", output[i]);
            }}
        }}
    """)
    found = np.float32(
        shell(f"gcc {STRICT} {SANITISED} stream.c snn.c -o stream && ./stream", tmp_path).split()
    )
    expected = reference(job).output.ravel()
    assert expected.std() > 0 and not found[: -len(expected)].any()
    np.testing.assert_array_equal(found[-len(expected) :], expected)


@pytest.mark.parametrize("name", ["2fast", "a-b", "../up", "", "main"])
def test_a_prefix_must_suit_c(name, tmp_path):
    with pytest.raises(DeployError, match="--name"):
        write_sources(job_for(shift_network()), tmp_path, name)


def test_without_a_compiler_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    graph = shift_network()
    with pytest.raises(DeployError, match=r"no-such-compiler.*install gcc or clang"):
        snn_deploy.export(graph, batch_for(graph), "c", tmp_path / "net")
    assert not list(tmp_path.iterdir())


@needs(cortex_m4.COMPILER)
def test_a_cross_compiler_in_cc_is_told_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", cortex_m4.COMPILER)
    graph = with_a_copy_and("x + x")
    with pytest.raises(DeployError, match=r"CC.*for this machine"):
        snn_deploy.export(graph, batch_for(graph), "c", tmp_path / "net")


@NEEDS_EMULATOR
def test_the_braille_example_in_short(tmp_path, monkeypatch, capfd):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "touch.npz", x=rng.poisson(0.6, (20, 6, 12)).astype("u1"), y=rng.integers(0, 27, 20))
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path / "touch.npz"), str(tmp_path), "--epochs", "2"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    on_host, on_emulator = re.search(
        r"(?s)takes for (\d+):.*best class so far:[ \d]* (\d+)", capfd.readouterr().out
    ).groups()
    assert int(on_host) == int(on_emulator)


@NEEDS_EMULATOR
def test_instructions_by_layer_and_in_the_worst_step_come_from_across_the_data(tmp_path):
    net = Builder((200,), events=True)
    graph = net.graph(net.linear(net.neuron(net.linear(net.input, 64)), 3))
    data = np.zeros((600, *graph.sample_shape), np.float32)
    data[300:, :, :40] = 1  # sorted, with silence first
    data[550:, 2] = 1
    details = snn_deploy.export(graph, data, "c", tmp_path / "net", precision="fixed").details
    by_layer = {layer["path"]: layer["instructions"] for layer in details["layers"]}
    assert sum(by_layer.values()) == details["emulated_instructions"] and min(by_layer.values()) > 0
    assert details["emulated_samples"] == 32
    operations = data.sum((1, 2)).mean() * 64
    assert 1 < by_layer["linear"] / operations < 6 and by_layer["linear"] > by_layer["neuron"]
    assert 200 * 64 < details["worst_step_instructions_from_events"] < details["worst_step_instructions"]
    assert details["emulated_instructions_from_events"] < details["emulated_instructions"]


def test_the_header_tells_of_the_frames_that_the_model_appends(tmp_path):
    net = Builder((4,), steps=3, events=True)
    graph = net.graph(net.linear(net.input, 3)).with_input(empty_steps=2)
    x = np.ones((2, 1, 4), np.float32)
    snn_deploy.export(graph, x, "c", tmp_path / "net")
    header = (tmp_path / "net/snn.h").read_text()
    assert "add 2 frames of zeros" in header and "SNN_SAMPLE_SIZE 12 " in header
