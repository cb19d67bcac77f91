"""The networks of `tuning.py`, each trained as its own framework would, and then cached."""

import runpy
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from firmware_networks import cached, fashion_mnist
from torch import nn

from snn_deploy.frontends.checkpoint import load_checkpoint

ROOT = Path(__file__).parents[1]


class Case(NamedTuple):
    """`keywords` say how the model is called."""

    model: nn.Module
    train: tuple[torch.Tensor, torch.Tensor]
    test: tuple[torch.Tensor, torch.Tensor]
    keywords: dict[str, Any]


def images():
    return fashion_mnist("train", None), fashion_mnist("t10k", None)


def teach(model, data, loss, updates, rate):
    x, y = data
    optimiser = torch.optim.Adam(model.train().parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, updates)
    for _ in range(updates):
        chosen = torch.randint(len(x), (64,))
        optimiser.zero_grad()
        loss(x[chosen], y[chosen]).backward()
        optimiser.step()
        schedule.step()


def demo(cache, folder):
    return Case(load_checkpoint(files("snn_deploy") / "demo_files/demo.safetensors").model, *images(), {})


def tutorial(cache, folder):
    """The tutorial's snnTorch model, on all of Fashion-MNIST."""
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    source = cache / "tutorial_model.py"
    source.write_text(page[page.index("# model.py") :].partition("```")[0], encoding="utf-8")
    names = runpy.run_path(str(source))
    torch.manual_seed(0)
    model, (train, test) = names["Net"](), images()

    def loss(x, y):
        return F.cross_entropy(model(x), y)

    cached(model, cache / "tutorial.safetensors", lambda: teach(model, train, loss, 1900, 5e-3))
    return Case(model, train, test, {})


def spikingjelly(cache, folder):
    """Multi-step, with batch norm, max pools and spiking outputs, fitted to one-hot firing rates."""
    from spikingjelly.activation_based import functional, layer, neuron, surrogate

    def lif():
        return neuron.LIFNode(surrogate_function=surrogate.ATan())

    torch.manual_seed(0)
    model = nn.Sequential(
        *(layer.Conv2d(1, 8, 3, 2, 1, bias=False), layer.BatchNorm2d(8), lif()),
        *(layer.Conv2d(8, 16, 3, 1, 1, bias=False), layer.BatchNorm2d(16), lif(), layer.MaxPool2d(2)),
        *(layer.Flatten(), layer.Dropout(0.1), layer.Linear(16 * 7 * 7, 10), lif()),
    )
    functional.set_step_mode(model, "m")
    train, test = images()

    def loss(x, y):
        rates = model(x.expand(4, *x.shape)).mean(0)
        functional.reset_net(model)
        return F.mse_loss(rates, F.one_hot(y, 10).float())

    cached(model, cache / "spikingjelly.safetensors", lambda: teach(model, train, loss, 1400, 1e-2))
    return Case(model, train, test, {"steps": 4})


def braille(cache, folder):
    """The recurrent network of examples/braille_on_cortex_m4.py, with that example's split."""
    example = runpy.run_path(str(ROOT / "examples/braille_on_cortex_m4.py"))
    torch.manual_seed(0)
    stored = np.load(folder / "braille.npz")
    order = torch.randperm(len(stored["y"]))
    x, y = torch.tensor(stored["x"]).float()[order], torch.tensor(stored["y"])[order]
    split = len(x) * 4 // 5
    train, model = (x[:split], y[:split]), example["Reader"]()

    def train_it():
        model.load_state_dict(example["trained"](*train, 60).state_dict())

    return Case(cached(model, cache / "braille.safetensors", train_it), train, (x[split:], y[split:]), {})
