"""The folder in other people's builds."""

import json
import re
import subprocess

import pytest

import snn_deploy
from snn_exporters.c import cortex_m4
from tests.exporters.c.building import STRICT, needs, shell
from tests.support import cells
from tests.support.graphs import Builder, batch_for

PROGRAM = """
#include "ear.h"
#include "test.h"
int main(void)
{
    static ear_state first;
    static test_state second;
    static ear_input sound[EAR_SAMPLE_SIZE];
    static test_input other[TEST_SAMPLE_SIZE];
    ear_output heard[EAR_OUTPUT_SIZE];
    test_output scores[TEST_OUTPUT_SIZE];
    return ear_run(&first, sound, heard) || test_run(&second, other, scores);
}
"""

# These stand in for the few commands of Zephyr and of ESP-IDF that the folder uses.
ZEPHYR = """
macro(zephyr_library_named name)
  add_library(${name} STATIC)
  set(current ${name})
endmacro()
macro(zephyr_library_sources)
  target_sources(${current} PRIVATE ${ARGN})
endmacro()
macro(zephyr_include_directories)
  target_include_directories(${current} PUBLIC ${ARGN})
endmacro()
set(ZEPHYR_CURRENT_MODULE_DIR somewhere)
"""
ZEPHYR_APPLICATION = """
add_library(zephyr_interface INTERFACE)
target_link_libraries(zephyr_interface INTERFACE m)
add_custom_target(zephyr_generated_headers)
"""
ESP_IDF = """
function(idf_component_register)
  cmake_parse_arguments(given "" "" "SRCS;INCLUDE_DIRS" ${ARGN})
  get_filename_component(name ${CMAKE_CURRENT_SOURCE_DIR} NAME)
  add_library(${name} STATIC ${given_SRCS})
  target_include_directories(${name} PUBLIC ${given_INCLUDE_DIRS})
endfunction()
set(ESP_PLATFORM 1)
"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """CMake keeps the name `test` for itself, and that network needs libm."""
    root, net = tmp_path_factory.mktemp("with space"), Builder((6,), events=True)
    graph = net.graph(
        net.linear(cells.elementwise(net, [net.neuron(net.linear(net.input, 8))], "tanh(x + 1)"), 3)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cortex_m4, "COMPILER", "no-such-compiler")  # the emulator only takes time here
        snn_deploy.export(graph, batch_for(graph), "c", root / "ear", name="ear", precision="fixed")
        snn_deploy.export(graph, batch_for(graph), "c", root / "test_network", name="test")
    return root


def configured(build, folders, text):
    (build / "program.c").write_text(PROGRAM)
    start = "cmake_minimum_required(VERSION 3.20)\nproject(firmware C)\nadd_executable(program program.c)\n"
    (build / "CMakeLists.txt").write_text(start + text.replace("FOLDERS", str(folders)))
    return subprocess.run(["cmake", "-B", "build"], cwd=build, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    "compiler", [pytest.param(name, marks=needs(name)) for name in ("gcc", cortex_m4.COMPILER)]
)
def test_every_source_file_together_defines_only_the_networks_names(compiler, folders, tmp_path):
    """As Arduino and some IDEs build a library. Firmware often defines CORTEX_M4 for reasons of its own."""
    shell(f"{compiler} {STRICT} -DCORTEX_M4 -c '{folders}'/ear/*.c", tmp_path)
    assert len(list(tmp_path.glob("*.o"))) == 3
    names = re.findall(r" [A-TV-Z] (\w+)", shell(f"{compiler.removesuffix('gcc')}nm *.o", tmp_path))
    functions = ("reset", "step", "step_events", "readout", "run", "to_input")
    assert sorted(names) == sorted(f"ear_{name}" for name in functions)


@needs("cmake", "make", "gcc")
@pytest.mark.parametrize(
    "system",
    [
        pytest.param('add_subdirectory("FOLDERS/ear" again)', id="plain, with one folder added twice"),
        pytest.param(f"{ZEPHYR}link_libraries(m)", id="imitated Zephyr module", marks=pytest.mark.slow),
        pytest.param(ZEPHYR_APPLICATION, id="imitated Zephyr application", marks=pytest.mark.slow),
        pytest.param(f"{ESP_IDF}link_libraries(m)", id="imitated ESP-IDF", marks=pytest.mark.slow),
    ],
)
def test_two_networks_build_into_one_program_with_cmake(system, folders, tmp_path):
    both = 'add_subdirectory("FOLDERS/ear" ear)\nadd_subdirectory("FOLDERS/test_network" other)'
    done = configured(
        tmp_path, folders, f"{system}\n{both}\ntarget_link_libraries(program ear test_network)\n"
    )
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    shell("cmake --build build && build/program", tmp_path)


@needs("cmake", "make", "gcc")
def test_cmake_stops_at_two_networks_of_one_name(folders, tmp_path):
    shell(f"cp -r '{folders}/ear' copy", tmp_path)
    done = configured(tmp_path, folders, 'add_subdirectory("FOLDERS/ear" ear)\nadd_subdirectory(copy)\n')
    assert done.returncode and "another --name" in " ".join(done.stderr.split())


def test_the_manifests_name_the_networks_own_files(folders):
    arduino = dict(
        line.split("=", 1) for line in (folders / "ear/library.properties").read_text().splitlines()
    )
    platformio = json.loads((folders / "ear/library.json").read_text())
    assert all(arduino[key] for key in ("name", "version", "author", "maintainer", "sentence"))
    assert (
        (arduino["name"], arduino["includes"])
        == (platformio["name"], platformio["headers"])
        == ("ear", "ear.h")
    )
    assert "+<ear.c>" in platformio["build"]["srcFilter"]
