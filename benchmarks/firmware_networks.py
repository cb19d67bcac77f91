"""The small networks of `firmware.py`. Each trains in under a CPU-minute, and is then cached."""

import gzip
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import parametrize

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
FIRING_RATE = 0.12  # that training aims at


class Case(NamedTuple):
    model: nn.Module
    calibration: torch.Tensor
    test: tuple[torch.Tensor, torch.Tensor]


def lif(potential, current, decay):
    potential = decay * potential + current
    smooth = (potential - 1) / (1 + 2 * (potential - 1).abs())  # only its slope is used
    spikes = (potential > 1).float() + (smooth - smooth.detach())
    return potential * (1 - spikes.detach()), spikes


class Layers(nn.Module):
    """LIF neurons behind each of `layers`, and a linear readout. With `feedback` the first are recurrent."""

    def __init__(self, layers, features, decay, feedback=None):
        super().__init__()
        self.layers, self.feedback, self.readout = nn.ModuleList(layers), feedback, nn.Linear(features, 10)
        self.decay = decay

    def forward(self, x):
        potentials, scores, rates, last = [0] * len(self.layers), [], [], None
        if self.feedback:
            last = x.new_zeros(len(x), self.feedback.in_features)
        for signal in x.unbind(1):
            for index, layer in enumerate(self.layers):
                current = layer(signal) + self.feedback(last) if self.feedback else layer(signal)
                potentials[index], signal = lif(potentials[index], current, self.decay)
                if self.training:
                    rates.append(signal.mean())
            last = signal
            scores.append(self.readout(signal.flatten(1)))
        if self.training:
            self.rates = torch.stack(rates).view(-1, len(self.layers)).mean(0)
        return torch.stack(scores).mean(0)


class Cheaper(nn.Module):
    """A weight as `change` leaves it, with the gradient of the weight itself."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, weight):
        return self.change(weight.detach()) + (weight - weight.detach())


def four_bits(weight):
    step = weight.abs().amax(1, keepdim=True) / 7
    return (weight / step).round() * step


def pruned(weight):
    return weight * (weight.abs() > weight.abs().quantile(0.9))


def train(model, data, steps, batch, rate, prepared=lambda x: x):
    x, y = data
    optimiser = torch.optim.AdamW(model.train().parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        chosen = torch.randint(len(x), (batch,))
        optimiser.zero_grad()
        loss = F.cross_entropy(4 * model(prepared(x[chosen])), y[chosen])
        (loss + 20 * (model.rates - FIRING_RATE).square().sum()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        schedule.step()


def cached(model: nn.Module, path: Path, teach: Callable[[], None]) -> nn.Module:
    if not path.exists():
        teach()
        save_file(model.state_dict(), path)
    model.load_state_dict(load_file(path))
    return model.eval()


def fashion_mnist(part, count):
    def values(name, header):
        content = gzip.decompress((FASHION_MNIST / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    images = values("images-idx3", 16).reshape(-1, 1, 28, 28)
    return images[:count] / 255, values("labels-idx1", 8)[:count].long()


def image_rows(part, count):
    """In place of spoken digits on 32 mel bands: an image as 50 rows of 32 values, none of them zero."""
    images, labels = fashion_mnist(part, count)
    return 3 * F.interpolate(images, (50, 32), mode="bilinear")[:, 0] - 0.9, labels


def recurrent(cache: Path, change=None) -> Case:
    """128 recurrent LIF neurons on 32 analog inputs. With `change`, it is then tuned to such weights."""
    torch.manual_seed(0)
    data, model = (
        image_rows("train", 20000),
        Layers([nn.Linear(32, 128)], 128, 0.9, nn.Linear(128, 128, False)),
    )
    cached(model, cache / "recurrent.safetensors", lambda: train(model, data, 600, 64, 0.005))

    def tune():
        layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
        for layer in layers:
            parametrize.register_parametrization(layer, "weight", Cheaper(change))
        train(model, data, 300, 64, 0.003)
        for layer in layers:
            parametrize.remove_parametrizations(layer, "weight")

    if change:
        cached(model, cache / f"recurrent-{change.__name__}.safetensors", tune)
    return Case(model, data[0][:256], image_rows("t10k", 2000))


def recordings(path):
    stored = np.load(path)
    return torch.tensor(stored["x"]).float(), torch.tensor(stored["y"])


def depthwise(cache: Path, folder: Path) -> Case:
    """A convolution and two depthwise separable ones, on N-MNIST in 10 bins."""
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(2, 16, 3, 2, 1),
        nn.Conv2d(16, 16, 3, 1, 1, groups=16),
        nn.Conv2d(16, 32, 1),
        nn.Conv2d(32, 32, 3, 2, 1, groups=32),
        nn.Conv2d(32, 32, 1),
    ]
    for layer in layers[1:]:
        layer.weight.data *= 4
    data, model = recordings(folder / "nmnist_train_T10.npz"), Layers(layers, 32 * 9 * 9, 0.5)
    cached(model, cache / "depthwise.safetensors", lambda: train(model, data, 200, 16, 0.005))
    return Case(model, data[0][::16], recordings(folder / "nmnist_test_T10.npz"))


def perceptron(cache: Path, folder: Path) -> Case:
    """2312-64-10 on N-MNIST at 1 ms. It learns from 4 ms of each 30 ms bin, drawn at that bin's rate."""
    torch.manual_seed(0)
    model = Layers([nn.Sequential(nn.Flatten(), nn.Linear(2312, 64))], 64, 0.9)

    def thinned(bins):
        rates = bins.repeat_interleave(4, 1) / 30
        return (torch.rand_like(rates) < rates).float()

    def teach():
        train(model, recordings(folder / "nmnist_train_T10.npz"), 300, 32, 0.01, thinned)

    test = recordings(folder / "nmnist_test_1ms.npz")
    return Case(cached(model, cache / "perceptron.safetensors", teach), test[0][::10], test)
