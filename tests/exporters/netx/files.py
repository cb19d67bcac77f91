"""NetX files as SLAYER writes them, and Lava's fixed-point rule in plain NumPy."""

import h5py
import numpy as np
import torch
import torch.nn.functional as F


def neuron(current=4096, voltage=700, threshold=80, **more):
    fields = {
        "type": "CUBA",
        "iDecay": current,
        "vDecay": voltage,
        "vThMant": threshold,
        "refDelay": 1,
    } | more
    return {f"neuron/{key}": value for key, value in fields.items()}


def weights(*shape, seed=0):
    return 2 * np.random.default_rng(seed).integers(-30, 45, shape).astype(np.float32)


def dense(outputs, inputs, **more):
    return {"type": "dense", "shape": [outputs], "weight": weights(outputs, inputs)} | neuron() | more


def conv(shape, inputs, **more):
    window = {"stride": [1, 1], "padding": [1, 0], "dilation": [1, 1], "groups": 1}
    layer = {"type": "conv", "shape": shape, "weight": weights(shape[0], inputs, 3, 2)}
    return layer | window | neuron() | more


def pool(shape, **more):
    window = {"stride": [2, 2], "padding": [0, 0], "dilation": [1, 1], "weight": np.full((1, 1, 2, 2), 40.0)}
    return {"type": "pool", "shape": shape} | window | neuron() | more


def write(path, layers):
    with h5py.File(path, "w") as file:
        for index, layer in enumerate(layers):
            for key, value in layer.items():
                file[f"layer/{index}/{key}"] = np.array([value], "S10") if key == "type" else value
    return path


def spike_trains(*shape):
    return (np.random.default_rng(1).random(shape) < 0.3).astype(np.float32)


def by_the_rule(layers, x):
    """Each layer's spikes [B, T, ...], and the last one's potentials."""
    trains = []
    for layer in layers:
        if "weight" not in layer:
            continue
        currents = _currents(layer, x).astype(np.int64)
        bias = np.reshape(layer.get("bias", 0), (-1, *[1] * (currents.ndim - 3))).astype(np.int64)
        keep_u, keep_v = 4096 - layer.get("neuron/iDecay", 0), 4096 - layer.get("neuron/vDecay", 4096)
        u = v = 0
        x, potentials = np.zeros(currents.shape), np.zeros(currents.shape)
        for step in range(x.shape[1]):
            u = np.trunc(u * keep_u / 4096) + 64 * currents[:, step]
            v = np.trunc(v * keep_v / 4096) + u + 64 * bias
            x[:, step] = v > 64 * layer.get("neuron/vThMant", 2**17)
            potentials[:, step] = v = v * (1 - x[:, step])
        trains.append(x)
    return trains, potentials


def _currents(layer, x):
    weight, steps, delay = layer["weight"], x.shape[1], np.asarray(layer.get("delay", 0), int)

    def late(values, by):
        return np.pad(values, [(0, 0), (by, 0), *[(0, 0)] * (values.ndim - 2)])[:, :steps]

    if layer["type"] == "dense":
        delay = delay[:, None] if delay.shape == weight.shape[:1] else delay
        x = x.reshape(len(x), steps, -1)
        return sum(late(x, by) @ (weight * (delay == by)).T for by in np.unique(delay))
    frames, kernel = torch.tensor(x).flatten(0, 1).double(), torch.tensor(weight).double()
    if layer["type"] == "pool":
        sums = F.avg_pool2d(frames, 2, ceil_mode=True, divisor_override=1) * kernel[0, 0, 0, 0]
    else:
        sums = F.conv2d(
            frames, kernel, None, layer["stride"], layer["padding"], layer["dilation"], layer["groups"]
        )
    sums = sums.unflatten(0, x.shape[:2]).numpy()
    return sum(late(sums, by) * (delay == by).reshape(-1, 1, 1) for by in np.unique(delay))
