"""The demo network as C: time against onnxruntime and emx-onnx-cgen, and instructions on a Cortex-M4.

    python benchmarks/c_speed.py

Times are CPU time for one sample, at batch 1 on one thread. All C is compiled with `CC -std=c99 -O2`.
The dense C needs `pip install emx-onnx-cgen`; instructions need arm-none-eabi-gcc and qemu-system-arm.
"""

import ctypes
import importlib.util
import subprocess
import sys
import tempfile
import time
from importlib.resources import files
from pathlib import Path

import numpy as np
import onnxruntime

import snn_deploy
from snn_exporters.c import folder as c_folder
from snn_exporters.c import host

DEMO = files("snn_deploy") / "demo_files"
ROUNDS = 5


def seconds(run, samples):
    def once():
        start = time.process_time()
        for sample in samples:
            run(sample)
        return (time.process_time() - start) / len(samples)

    return min(once() for _ in range(ROUNDS))


def library(source):
    path = source.with_suffix(".so")
    subprocess.run([*host.compiler(), *host.FLAGS, "-shared", "-fPIC", source, "-o", path, "-lm"], check=True)
    return ctypes.CDLL(str(path))


def address(array):
    return ctypes.c_void_p(array.ctypes.data)


def ours(export, images):
    run, state = library(export.path / "snn.c").snn_run, np.zeros(export.details["ram_bytes"], np.uint8)
    if export.precision == "fixed":
        images = np.rint(images * export.details["input_scale"]).astype(np.int16)
    output = np.zeros(10, np.int32 if export.precision == "fixed" else np.float32)
    memory, result = address(state), address(output)
    return seconds(lambda image: run(memory, image, result), list(map(address, images))), output


def in_onnxruntime(path, images):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    [given] = session.get_inputs()
    feeds = [{given.name: image[None]} for image in images]
    return seconds(lambda feed: session.run(None, feed), feeds), given.shape[0]


def in_dense_c(path, batch_axis, images):
    source = path.with_name("dense.c")
    command = [
        sys.executable,
        "-m",
        "emx_onnx_cgen",
        "compile",
        path,
        source,
        "--input-dim",
        f"{batch_axis}=1",
    ]
    options = ["--model-name", "dense", "--large-temp-threshold", "0", "--large-weight-threshold", "0"]
    subprocess.run([*command, *options], check=True, stdout=subprocess.DEVNULL)
    run, output = library(source).dense, np.zeros(10, np.float32)
    return seconds(lambda image: run(image, address(output)), list(map(address, images))), output


def main():
    images = np.load(DEMO / "images.npz")["x"].reshape(-1, 1, 28, 28).astype(np.float32) / 255
    graph = snn_deploy.load(str(DEMO / "demo.safetensors"))
    expected = snn_deploy.simulate(graph, images[-1:]).output[0]
    counts = snn_deploy.profile(graph, c_folder.samples_to_store(images)).per_sample
    with tempfile.TemporaryDirectory() as scratch:
        onnx = snn_deploy.export(graph, images, "onnx", Path(scratch, "demo.onnx")).path
        runtime, batch_axis = in_onnxruntime(onnx, images)
        others = {"onnxruntime": runtime}
        if importlib.util.find_spec("emx_onnx_cgen"):
            others["emx-onnx-cgen"], output = in_dense_c(onnx, batch_axis, images[-20:])
            assert output.argmax() == expected.argmax()
        print(", ".join(f"{name} {1e3 * taken:.3f} ms" for name, taken in others.items()))
        for precision in ("float", "fixed"):
            export = snn_deploy.export(graph, images, "c", Path(scratch, precision), precision=precision)
            taken, output = ours(export, images)
            assert output.argmax() == expected.argmax()
            ratios = ", ".join(
                f"{other / taken:.1f} times as fast as {name}" for name, other in others.items()
            )
            print(f"C in {precision}: {1e3 * taken:.3f} ms, {ratios}")
            print("  flash {flash_bytes:,} bytes, RAM {ram_bytes:,} bytes".format(**export.details))
            if instructions := export.details["emulated_instructions"]:
                each = instructions / (counts.ac + counts.mac)
                print(f"  {instructions:,} instructions on the emulator, {each:.2f} a synaptic operation")


if __name__ == "__main__":
    main()
