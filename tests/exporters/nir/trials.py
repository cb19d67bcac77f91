"""Run a small export with each feature in each other importer, and write what happens to importers.json.

python -m tests.exporters.nir.trials
"""

import json
import tempfile
from contextlib import redirect_stdout
from importlib import import_module
from importlib.metadata import version
from io import StringIO
from pathlib import Path

import nir
import numpy as np
import torch

from snn_deploy import ir
from snn_exporters.nir import NirTarget
from snn_exporters.nir.importers import FEATURES, TABLE, TIES
from tests.exporters.networks import Balanced, conv, exported, integrator, pool

STEPS, OFF_THE_GRID = 8, 0.5037
IMPORTERS = {
    "Sinabs": ("sinabs", lambda path, _: import_module("sinabs.nir").from_nir(nir.read(path), batch_size=1)),
    "Norse": ("norse", lambda path, dt: import_module("norse.torch").from_nir(nir.read(path), dt=dt)),
    "snnTorch": (
        "snntorch",
        lambda path, _: import_module("snntorch.import_nir").import_from_nir(nir.read(path)),
    ),
    "SpikingJelly": (
        "spikingjelly",
        lambda path, dt: import_module("spikingjelly.activation_based.nir_exchange").import_from_nir(
            path, dt=dt
        ),
    ),
}


def fire(net, x, **neuron):
    return net.neuron(x, **{"threshold": OFF_THE_GRID} | neuron)


def dense(**neuron):
    return (12,), lambda net, x: fire(net, net.linear(x, 16), **neuron)


def readout(**values):
    return (12,), lambda net, x: integrator(
        net, net.linear(fire(net, net.linear(x, 16)), 4), gain=1, **values
    )


def of_a_map(block):
    return (4, 6, 6), lambda net, x: fire(net, block(net, fire(net, net.conv(x, 4))))


def pooled(padding, divisor):
    window = (2, 2), (2, 2), ((padding,) * 2,) * 2
    return (2, 6, 6), lambda net, x: pool(net, fire(net, net.conv(x, 4)), ir.AvgPool, *window, divisor)


def of_a_row(block):
    return (16,), lambda net, x: fire(net, block(net, fire(net, net.linear(x, 16))))


def scaled_by_element(net, x):
    scale = net.eighths(1, *x.shape, low=2, high=9)
    return net.node(ir.Affine, [x], scale=scale, offset=np.zeros_like(scale))


def offset_by_element(net, x):
    offset = net.eighths(1, *x.shape)
    return net.node(ir.Affine, [x], scale=np.ones_like(offset), offset=offset)


def shortcut(net, x):
    branch = fire(net, net.linear(fire(net, net.linear(x, 16)), 16))
    return net.add(net.linear(net.add(x, branch), 16), net.linear(x, 16))


TRIALS = {
    "LIF nodes": dense(),
    "IF nodes": dense(decay=1),
    "CubaLIF nodes": dense(synapse_decay=0.5),
    "LI nodes": readout(decay=0.5),
    "I nodes": readout(decay=1),
    "CubaLI nodes": readout(decay=0.5, synapse_decay=0.5),
    "Linear nodes": of_a_row(lambda net, x: net.node(ir.Linear, [x], weight=net.eighths(16, 16))),
    "Conv1d nodes": ((2, 9), lambda net, x: fire(net, conv(net, x, 2, (3,), ((1, 1),)))),
    "Conv2d nodes": of_a_map(lambda net, x: net.conv(x, 4, stride=2)),
    "AvgPool2d nodes": pooled(0, 4),
    "SumPool2d nodes": pooled(0, 1),
    "Flatten nodes": of_a_map(lambda net, x: net.linear(net.flatten(x), 16)),
    "Scale nodes": of_a_map(scaled_by_element),
    "Delay nodes": of_a_row(lambda net, x: net.node(ir.Delay, [x], steps=2)),
    "Threshold nodes": dense(decay=0, reset=ir.Reset.NONE),
    "a loop": ((12,), lambda net, x: net.recurrent(net.linear(x, 16), threshold=OFF_THE_GRID)),
    "edges that meet": of_a_row(shortcut),
    "edges that meet at the output": (
        (12,),
        lambda net, x: net.add(fire(net, net.linear(x, 16)), fire(net, net.linear(x, 16))),
    ),
    "a second input, `valid`": (
        (1, 1, 1),
        lambda net, x: fire(net, offset_by_element(net, net.conv(x, 2, padding=2))),
    ),
    "a dilated convolution": of_a_map(lambda net, x: net.conv(x, 4, padding=2, dilation=2)),
    "a padded pool": pooled(1, 1),
    "a decay of 0": dense(decay=0),
    "a layer in which only some neurons leak": dense(decay=np.resize([0.5, 1], 16)),
    "neurons that differ within a layer": dense(
        decay=np.resize([0.25, 0.5, 0.75], 16), threshold=np.linspace(0.3, 0.9, 16)
    ),
    "a reset to another value than 0": dense(reset_value=-0.5),
    "time constants for another step than 0.0001 s": dense(),
    TIES: ((12,), lambda net, x: net.neuron(x, threshold=0.5)),
}


def steps_of(model, x, steps):
    state, outputs = None, []
    for _ in range(steps):
        output, state = model(x) if state is None else model(x, state)
        outputs.append((output[0] if isinstance(output, tuple) else output).detach().numpy().ravel())
    return np.stack(outputs)


def effects(feature, path, importers):
    """What each importer does with the file: same, refuses or differs."""
    shape, build = TRIALS[feature]
    net, dt = Balanced(shape, steps=STEPS), 1e-3 if feature.startswith("time constants") else 1e-4
    job, expected = exported(
        NirTarget(dt=dt), net.graph(build(net, net.input), readout=ir.Readout.STEPS), path, 3
    )
    assert feature == TIES or FEATURES[feature](nir.read(path), dt)
    assert expected.output.std() > 0
    wanted, seen = expected.output.reshape(3, STEPS, -1), {}
    for name in importers:
        _, importer = IMPORTERS[name]
        try:
            with redirect_stdout(StringIO()):
                found = [steps_of(importer(path, dt), x[None], STEPS) for x in torch.tensor(job.examples)]
        except ImportError:
            raise
        except Exception:
            seen[name] = "refuses"
        else:
            same = np.shape(found) == wanted.shape and np.allclose(found, wanted, atol=1e-4)
            seen[name] = "same" if same else "differs"
    return seen


def attributed(path):
    """Most trials have LIF nodes, so a failure that those alone cause is not put down to the feature."""
    table = {}
    for feature in FEATURES:
        table[feature] = seen = effects(feature, path, IMPORTERS)
        if feature != "LIF nodes" and FEATURES["LIF nodes"](nir.read(path), None):
            table[feature] = {
                name: effect
                for name, effect in seen.items()
                if not effect == table["LIF nodes"][name] != "same"
            }
    return table


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        table = {
            "versions": {name: version(package) for name, (package, _) in IMPORTERS.items()},
            "effects": attributed(Path(folder, "net.nir")),
        }
    TABLE.write_text(json.dumps(table, indent=1) + "\n", encoding="utf-8")
