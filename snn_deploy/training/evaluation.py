"""How well a run went: its accuracy, and the signs that it could not learn."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from snn_deploy.data import distributed
from snn_deploy.messages.diagnostics import warn
from snn_deploy.nn.lif import LIF
from snn_deploy.training.loop import Examples

MOST_SAMPLES_CHECKED = 256  # for layers that never fire


@torch.no_grad()
def accuracy(model: nn.Module, tests: Examples, batch_size: int, device: torch.device) -> float:
    correct = 0
    for indices in distributed.shard(torch.arange(len(tests)).split(batch_size)):
        x, labels = tests[indices]
        correct += int((model(x.to(device)).argmax(1).cpu() == labels).sum())
    return sum(distributed.gather(correct)) / len(tests)


def warn_of_absent_classes(labels: np.ndarray, classes: int) -> None:
    absent = np.setdiff1d(np.arange(classes), labels)
    if len(absent):
        warn(
            f"The training data has no sample of {len(absent)} of the {classes} classes, "
            f"starting with class {absent[0]}. Labels count from 0."
        )


@torch.no_grad()
def warn_of_silent_layers(
    model: nn.Module, examples: Examples, batch_size: int, device: torch.device
) -> None:
    silent = {module: name for name, module in model.named_modules() if isinstance(module, LIF)}

    def note_spikes(module: LIF, _: object, spikes: Tensor) -> None:
        if spikes.any():
            silent.pop(module, None)

    hooks = [module.register_forward_hook(note_spikes) for module in silent]
    checked = torch.arange(0, len(examples), math.ceil(len(examples) / MOST_SAMPLES_CHECKED))
    for indices in checked.split(batch_size):
        if silent:
            model(examples[indices][0].to(device))
    for hook in hooks:
        hook.remove()
    if silent:
        warn(
            f"No neuron of {', '.join(silent.values())} fired on {len(checked)} training samples; "
            "train longer or lower the threshold."
        )
