"""Small trained networks, each written in another way, and their data."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import nn

FEATURES, HIDDEN, CLASSES = 16, 32, 4


def blobs(count=600, seed=0):
    """Values in [0, 1], scattered round one centre for each class."""
    centres = torch.rand(CLASSES, FEATURES, generator=torch.Generator().manual_seed(7))
    noise = torch.randn(count, FEATURES, generator=torch.Generator().manual_seed(seed))
    labels = torch.arange(count) % CLASSES
    return (centres[labels] + 0.15 * noise).clamp(0, 1), labels


def events(count=600, seed=0, steps=5):
    x, labels = blobs(count, seed)
    chance = torch.rand(count, steps, FEATURES, generator=torch.Generator().manual_seed(seed))
    return (chance < x[:, None] ** 2).float(), labels


def fire(excess):
    smooth = torch.sigmoid(4 * excess)
    return (excess > 0).float() + (smooth - smooth.detach())


class Net(nn.Module):
    """Two layers of LIF neurons on a static input."""

    def __init__(self):
        super().__init__()
        self.T = 4
        self.first, self.second = nn.Linear(FEATURES, HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        self.out = nn.Linear(HIDDEN, CLASSES)
        self.fire = fire

    def forward(self, x):
        early = late = 0
        scores = []
        for _ in range(self.T):
            early = 0.5 * early + self.first(x)
            spikes = self.fire(early - 0.5)
            early = early * (1 - spikes)
            late = 0.5 * late + self.second(spikes)
            spikes = self.fire(late - 0.5)
            late = late * (1 - spikes)
            scores.append(self.out(spikes))
        return self.read_out(torch.stack(scores))

    def read_out(self, scores):
        return scores.mean(0)


def taught(model, x, y, loss=F.cross_entropy, updates=80):
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(updates):
        chosen = torch.randint(len(x), (64,))
        optimiser.zero_grad()
        loss(model(x[chosen]), y[chosen]).backward()
        optimiser.step()
    model.zero_grad()
    return model.eval()


@cache
def _weights():
    torch.manual_seed(0)
    return taught(Net(), *blobs()).state_dict()


def trained(kind=Net):
    """`Net` or a subclass, with the same trained weights."""
    model = kind()
    model.load_state_dict(_weights())
    return model.eval()


def accuracy(model, x, y):
    with torch.no_grad():
        return float((model(x).argmax(1) == y).float().mean())
