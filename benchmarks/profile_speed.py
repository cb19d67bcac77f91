"""A full profile against a plain PyTorch forward pass and two other counters, on ResNet-20 at T=4 and on a
recurrent MLP at T=200.

    python benchmarks/profile_speed.py cifar10_test.npz

The weights are untrained; each layer's threshold is set to give the firing rate. A profile's time includes
its set-up, summary and check against the model, but not capture. All use the same threads, and each figure is
the best of its repeats. The first line is the cost of compiling the kernels, which each process pays once.
"""

import argparse
import time
from importlib.resources import files

import numpy as np
import torch
from neurobench.benchmarks import Benchmark
from neurobench.metrics.workload import SynapticOperations
from neurobench.models import TorchModel
from spikingjelly.activation_based import op_counter
from torch.utils.data import DataLoader, TensorDataset

import snn_deploy
from snn_deploy.nn import LIF, zoo

BATCH = 16


@torch.no_grad()
def network_firing_at(rate, images, shift="none"):
    def set_threshold(neuron, inputs):
        low, high = 0.0, 8.0
        for _ in range(10):
            neuron.threshold = (low + high) / 2
            too_many = neuron.forward(*inputs).mean() > rate
            low, high = (neuron.threshold, high) if too_many else (low, neuron.threshold)

    torch.manual_seed(0)
    model = zoo.build("resnet20", steps=4, shift=shift)
    hooks = [m.register_forward_pre_hook(set_threshold) for m in model.modules() if isinstance(m, LIF)]
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
    model(images)
    for hook in hooks:
        hook.remove()
    return model.eval()


@torch.no_grad()
def forward(model, images):
    for batch in images.split(BATCH):
        model(batch)


def spikingjelly(model, images):
    with op_counter.DispatchCounterMode([op_counter.ACCounter(), op_counter.MACCounter()]):
        forward(model, images)


@torch.no_grad()
def neurobench(model, images):
    loader = DataLoader(TensorDataset(images, torch.zeros(len(images))), BATCH)
    Benchmark(TorchModel(model), loader, [], [], [[], [SynapticOperations]]).run(quiet=True)


def in_own_loop(model, images):
    with snn_deploy.Profiler(model) as profiler:
        forward(model, images)
    return profiler.result()


class RecurrentMlp(torch.nn.Module):
    """700 channels, 256 recurrent neurons and 20 classes, as for spoken digits."""

    def __init__(self):
        super().__init__()
        self.forth, self.back, self.out = (torch.nn.Linear(*s) for s in ((700, 256), (256, 256), (256, 20)))

    def forward(self, x):
        v = spikes = x.new_zeros(len(x), 256)
        total = 0
        for frame in x.unbind(1):
            v = 0.9 * v * (1 - spikes) + self.forth(frame) + self.back(spikes)
            spikes = (v > 0.5).float()
            total = total + self.out(spikes)
        return total


def first_job():
    graph = snn_deploy.load(files("snn_deploy") / "demo_files/demo.safetensors")
    images = np.load(files("snn_deploy") / "demo_files/images.npz")["x"][:16]
    for which in ("first", "second"):
        start = time.perf_counter()
        snn_deploy.profile(graph, images)
        print(f"The {which} profile of 16 images on the demo network: {time.perf_counter() - start:.2f} s")


def compare(title, model, data, options, **capturing):
    graph = snn_deploy.capture(model, data[:4], **capturing)
    few = data[: max(BATCH, min(len(data) // 4, 4 * BATCH))]  # the others have next to no set-up to spread
    runs = {
        "PyTorch forward": (forward, model, few),
        "snn-deploy profile": (snn_deploy.profile, graph, data),
        "snn-deploy Profiler (live)": (in_own_loop, model, few),
        "SpikingJelly AC and MAC counters": (spikingjelly, model, few),
        "NeuroBench synaptic operations": (neurobench, model, few),
    }
    rate = snn_deploy.profile(graph, few, verify=1).firing_rate
    print(f"\n{title}, {rate:.1%} firing, {torch.get_num_threads()} threads")
    in_own_loop(model, data[:2])
    clock = time.process_time if options.cpu_time else time.perf_counter
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(options.repeats):
        for name, (run, network, given) in runs.items():
            start = clock()
            run(network, given)
            best[name] = min(best[name], (clock() - start) / len(given))
    for name, seconds in best.items():
        print(
            f"{name:34}{seconds * 1e3:8.1f} ms a sample{seconds / best['PyTorch forward']:8.2f}x", flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="an .npz file whose x holds uint8 CIFAR-10 images [N, 3, 32, 32]")
    parser.add_argument("--samples", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rates", type=float, nargs="*", default=[0.17])
    parser.add_argument("--shift", choices=["none", "paper"], default="none")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args()
    images = torch.tensor(np.load(options.data)["x"][: options.samples]) / 255
    first_job()
    torch.manual_seed(0)
    events = (torch.rand(min(options.samples, 256), 200, 700) < 0.05).float()
    compare("Recurrent MLP", RecurrentMlp().eval(), events, options, temporal=True)
    for rate in options.rates:
        compare("ResNet-20", network_firing_at(rate, images[:BATCH], options.shift), images, options, steps=4)
