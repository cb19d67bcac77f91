"""Build the network in this folder from stock Lava processes, and check it against the stored vectors.

Needs lava-nc 0.10.0, NumPy and SciPy. Usage: python run.py
"""

import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

import compat  # noqa: F401
import numpy as np
from lava.magma.core.run_conditions import RunSteps
from lava.magma.core.run_configs import Loihi2SimCfg
from lava.proc.conv.process import Conv
from lava.proc.io import sink, source
from lava.proc.lif.process import LIF, LIFReset
from lava.proc.sparse.process import DelaySparse, Sparse
from scipy.sparse import csr_matrix

VERSION = 1
SMALL_CHANNELS = {"pypy_channel_size": 2}  # the default takes gigabytes of shared memory

Entry = dict[str, Any]


def load(folder: Path) -> Entry:
    """The manifest, with each {"array": key} replaced by that array of parameters.npz."""
    with np.load(folder / "parameters.npz") as arrays:
        text = (folder / "manifest.json").read_text(encoding="utf-8")
        manifest = json.loads(
            text, object_hook=lambda entry: arrays[entry["array"]] if "array" in entry else entry
        )
    if manifest["version"] != VERSION:
        raise ValueError(f"the manifest has version {manifest['version']}; this script reads {VERSION}")
    if "processes" in manifest:  # only a network in float has processes of its own
        manifest["processes"] = imported(folder / manifest["processes"])
    return manifest


def imported(path: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def build(manifest: Entry, feeds: dict[str, Any]) -> dict[str, Any]:
    """Make the neurons, and connect them to each other and to the ports in `feeds`."""
    neurons = {key: make_neurons(entry, manifest) for key, entry in manifest["neurons"].items()}
    ports = feeds | {key: process.s_out for key, process in neurons.items()}
    if manifest["clock"] is not None:
        ports["clock"] = source.RingBuffer(data=manifest["clock"]).s_out
    for entry in manifest["synapses"]:
        synapses, port = make_synapses(entry, manifest), ports[entry["source"]]
        target = getattr(neurons[entry["target"]], entry.get("port", "a_in"))
        (port if port.shape == synapses.s_in.shape else port.flatten()).connect(synapses.s_in)
        out = synapses.a_out
        (out if out.shape == target.shape else out.reshape(target.shape)).connect(target)
    return neurons


def make_neurons(entry: Entry, manifest: Entry) -> Any:
    shape, period = tuple(entry["shape"]), manifest["period"]
    if "generated" in entry:
        arguments = dict(entry["generated"])
        return getattr(manifest["processes"], arguments.pop("class"))(shape=shape, period=period, **arguments)
    if entry["role"] == "relay":  # it keeps nothing from one step to the next
        return LIF(shape=shape, **entry["lif"])
    return LIFReset(shape=shape, reset_interval=period, reset_offset=entry["start"] + 1, **entry["lif"])


def make_synapses(entry: Entry, manifest: Entry) -> Any:
    options = {"num_message_bits": entry["message_bits"]}
    if "conv" in entry:
        return Conv(**entry["conv"] | {"input_shape": tuple(entry["conv"]["input_shape"])}, **options)
    matrix = entry["sparse"]
    places, shape = (matrix["indices"], matrix["indptr"]), tuple(matrix["shape"])
    options |= {
        "weights": csr_matrix((matrix["weights"], *places), shape),
        "weight_exp": matrix["weight_exp"],
    }
    if "instant" in entry:
        return manifest["processes"].InstantSynapses(weights=options["weights"])
    if matrix["delays"] is None:
        return Sparse(**options)
    return DelaySparse(delays=csr_matrix((matrix["delays"].astype(int), *places), shape), **options)


def frame(manifest: Entry, feed: Entry, samples: np.ndarray, step: int) -> np.ndarray:
    """What a feed sends at `step`. `samples` is [samples, 1 or T, elements]; they follow each other."""
    index, own_step = divmod(step - feed["start"], manifest["period"])
    if not 0 <= index < len(samples):
        return np.zeros(feed["element"].shape, samples.dtype)
    read = np.clip(own_step + feed["offset"], 0, samples.shape[1] - 1)
    return samples[index, read, feed["element"]] * ((feed["first"] <= own_step) & (own_step < feed["stop"]))


def simulate(manifest: Entry, samples: np.ndarray) -> np.ndarray:
    """The output neurons' spikes, or their potentials if they never fire: [samples, steps, elements]."""
    last = manifest["neurons"][manifest["output"]]
    duration = last["start"] + len(samples) * manifest["period"]
    feeds = {}
    for key, feed in manifest["feeds"].items():
        frames = [frame(manifest, feed, samples, step) for step in range(duration)]
        feeds[key] = source.RingBuffer(data=np.stack(frames, axis=-1)).s_out
    output = build(manifest, feeds)[manifest["output"]]
    if last["role"] == "readout":
        probe = sink.Read(buffer=duration)
        probe.connect_var(output.v)
    else:
        probe = sink.RingBuffer(shape=output.s_out.shape, buffer=duration)
        output.s_out.connect(probe.a_in)
    try:
        output.run(RunSteps(duration), Loihi2SimCfg(select_tag=manifest["tag"]), SMALL_CHANNELS)
        values = probe.data.get().T  # Lava's axes are PyTorch's in reverse
    finally:
        output.stop()
    return values[last["start"] :].reshape(len(samples), manifest["period"], -1)[:, : manifest["steps"]]


def main() -> None:
    folder = Path(__file__).parent
    with np.load(folder / "vectors.npz") as vectors:
        inputs, expected = vectors["inputs"], vectors["outputs"]
    wrong = (simulate(load(folder), inputs) != expected).any(axis=(1, 2))
    print(f"{len(wrong) - wrong.sum()} of {len(wrong)} samples give the stored outputs")
    sys.exit(3 if wrong.any() else 0)


if __name__ == "__main__":
    main()
