"""What a record asks of each network, with only what users and plug-ins have, so it outlives a redesign."""

import hashlib
import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import h5py
import numpy as np
import onnx
import torch
from record_cases import Case, Subject
from torch import nn

import snn_deploy
from snn_deploy import ir

Found = Mapping[str, Any]


class Probe(NamedTuple):
    """It takes every `stride`th case of a family. `look` gets a graph, or the model if `of_model`."""

    name: str
    look: Callable[[Subject], Found]
    stride: int = 1
    of_model: bool = False

    def is_due(self, case: Case) -> bool:
        if case.family == "examples":
            return True
        stride = self.stride * (2 if case.family == "zoo" and self.stride > 1 else 1)
        offset = zlib.crc32(self.name.encode())  # so that the costly probes fall on different cases
        return (case.number + offset) % stride == 0


def observe(case: Case, probes: Iterable[Probe]) -> Iterator[tuple[str, Found]]:
    """The entry `case` comes first. If that differs, the two records were not given the same network."""
    torch.manual_seed(0)
    subject = case.build()
    yield "case", fingerprint(subject)
    is_model = isinstance(subject.network, nn.Module)
    for probe in probes:
        if probe.of_model and is_model:
            yield probe.name, outcome(probe.look, subject)
    of_graph = [probe for probe in probes if not probe.of_model]
    if is_model and of_graph:
        try:
            subject = replace(
                subject, network=snn_deploy.capture(subject.network, subject.x, **subject.options)
            )
        except snn_deploy.DeployError as error:
            yield "capture", failure(error) | {"profile": outcome(profile_of_model, subject)}
            return
        yield "capture", {"nodes": [type(node).__name__ for node in subject.network.nodes]}
    for probe in of_graph:
        yield probe.name, outcome(probe.look, subject)


def outcome(look: Callable[[Subject], Found], subject: Subject) -> Found:
    try:
        return look(subject)
    except Exception as error:  # a crash is a difference to report, like any other
        return failure(error)


def failure(error: Exception) -> dict[str, Any]:
    return {"error": type(error).__name__, "message": str(error).splitlines()}


def fingerprint(subject: Subject) -> Found:
    if isinstance(subject.network, ir.Graph):
        weights = [node.weight for node in subject.network.nodes if hasattr(node, "weight")]
    else:
        weights = [tensor.numpy() for tensor in subject.network.state_dict().values()]
    return {
        "weights": digest(b"".join(values.tobytes() for values in weights)),
        "data": digest(np.asarray(subject.x).tobytes()),
    }


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def check(subject: Subject) -> Found:
    return snn_deploy.check(subject.network, data=subject.data).to_dict()


def counts(result: Any) -> Found:
    return result.to_dict() | {"sample_energy_j": np.asarray(result.sample_energy_j)}


def profile(subject: Subject, **options: Any) -> Found:
    """The totals of every convention, and the layers of one."""
    return counts(snn_deploy.profile(subject.network, subject.data, **options))


def profile_of_model(subject: Subject, **options: Any) -> Found:
    return profile(subject, **subject.options, **options)


def own_loop(subject: Subject) -> Found:
    if subject.evaluate is None:
        return {}
    with torch.no_grad(), snn_deploy.Profiler(subject.network) as profiler:
        subject.evaluate()
    return counts(profiler.result(samples=len(subject.x)))


def simulate(subject: Subject, backend: str, **options: Any) -> Found:
    result = snn_deploy.simulate(subject.network, subject.data, backend, spikes=len(subject.x), **options)
    return {"output": result.output, "spikes": result.spikes} | result.to_dict()


def export(subject: Subject, target: str, **options: Any) -> Found:
    path = Path(f"{'-'.join([target, *options])}.{target}")
    result = snn_deploy.export(
        subject.network, subject.data, target, path, max_loss=np.inf, **options
    ).to_dict()
    return result | {"files": contents(path)}


def nir_read_back(subject: Subject) -> Found:
    exported = export(subject, "nir")
    return {"export": exported, "profile": profile(replace(subject, network=snn_deploy.load("nir.nir")))}


class _Seen(BaseException):
    """Ends an export once its files are written."""


def written(subject: Subject, target: str, **options: Any) -> Found:
    """An export up to its last link, which would start Lava or a compiler."""
    kind = entry_points(group="snn_deploy.targets")[target].load()
    write, found = kind.write, {}

    def write_and_stop(self: Any, job: Any, path: Path) -> None:
        result = write(self, job, path)
        found.update(
            details=result.details, notes=result.notes, warnings=result.warnings, files=contents(path)
        )
        raise _Seen

    try:
        with patch.object(kind, "write", write_and_stop):
            snn_deploy.export(subject.network, subject.data, target, f"unfinished.{target}", **options)
    except _Seen:
        return found
    raise AssertionError(f"{target} did not write")


def contents(path: Path) -> Any:
    if path.is_dir():
        return {entry.name: contents(entry) for entry in sorted(path.iterdir())}
    if path.suffix == ".json":
        return json.loads(path.read_text("utf-8"))
    if path.suffix == ".npz":
        return {name: summary(values) for name, values in np.load(path).items()}
    if path.suffix == ".onnx":
        return onnx_contents(onnx.load(path))
    if h5py.is_hdf5(path):
        return hdf5_contents(path)
    return digest(path.read_bytes())


def summary(values: np.ndarray) -> str:
    content = repr(values.tolist()).encode() if values.dtype == object else values.tobytes()
    return f"{values.dtype}{list(values.shape)} {digest(content)}"


def onnx_contents(model: onnx.ModelProto) -> Found:
    return {
        "inputs": [onnx.helper.printable_value_info(port) for port in model.graph.input],
        "outputs": [onnx.helper.printable_value_info(port) for port in model.graph.output],
        "metadata": {entry.key: entry.value for entry in model.metadata_props},
        "operators": Counter(operators(model.graph)),
    }


def operators(graph: onnx.GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from operators(attribute.g)


def hdf5_contents(path: Path) -> Found:
    """A NIR or NetX file. Each node of either has a `type`."""
    arrays = {}

    def visit(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            arrays[name] = np.asarray(item[()])

    with h5py.File(path) as file:
        file.visititems(visit)
    kinds = Counter(str(values.astype(str)) for name, values in arrays.items() if name.endswith("/type"))
    return {"kinds": kinds, "arrays": {name: summary(values) for name, values in arrays.items()}}


# The strides are primes, so that none keeps step with a family's own pattern.
PROBES = (
    Probe("live", partial(profile_of_model, live=True), of_model=True),
    Probe("live-own-loop", own_loop, 2, of_model=True),
    Probe("check", check),
    Probe("profile", profile),
    Probe("profile-paper", partial(profile, convention="paper"), 7),
    Probe("profile-neurobench", partial(profile, convention="neurobench"), 7),
    Probe("reference", partial(simulate, backend="reference")),
    Probe("stream", partial(simulate, backend="stream")),
    Probe("onnx", partial(simulate, backend="onnx"), 3),
    Probe("onnx-file", partial(export, target="onnx"), 7),
    Probe("onnx-streaming", partial(export, target="onnx", streaming=True), 5),
    Probe("nir", partial(simulate, backend="nir"), 5),
    Probe("nir-file", nir_read_back, 3),
    Probe("loihi-integers", partial(simulate, backend="reference", precision="fixed"), 3),
    Probe(
        "loihi-approximate", partial(simulate, backend="reference", precision="fixed", approximate=True), 17
    ),
    Probe("loihi-fit", partial(written, target="loihi2"), 2),
    Probe("loihi-netx", partial(written, target="netx"), 5),
    Probe("c-source", partial(written, target="c", precision="fixed"), 3),
    Probe("c-float", partial(simulate, backend="c"), 23),
    Probe("c-fixed", partial(simulate, backend="c", precision="fixed"), 17),
    Probe("c-float-folder", partial(export, target="c"), 61),
    Probe("c-fixed-folder", partial(export, target="c", precision="fixed"), 41),
)
