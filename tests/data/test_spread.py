from itertools import count

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from snn_deploy.data import open_samples, samples


class Endless(IterableDataset):
    def __iter__(self):
        return ((torch.tensor([float(index)]), index % 10) for index in count())


def taken(data, most):
    batch = next(data.spread(most).batches(most, temporal=False))
    assert (batch.y == batch.x[:, 0] % 10).all()
    return batch.x[:, 0]


@pytest.mark.parametrize("form", ["arrays", "dataset", "loader"])
def test_spread_takes_one_sample_from_each_stretch_whatever_the_limit_was(form):
    x, y = np.arange(200.0)[:, None], np.arange(200) % 10
    rows = list(zip(x, y, strict=True))
    limited = open_samples({"arrays": (x, y), "dataset": rows, "loader": DataLoader(rows, 7)}[form], limit=5)
    assert taken(limited, 20).tolist() == [0, 1, 2, 3, 4]
    found = taken(limited.unlimited(), 20)
    assert (found // 10).tolist() == list(range(20))
    assert len(set(found % 10)) > 5
    assert (found == taken(limited.unlimited(), 20)).all()


def test_spread_stops_in_endless_data(monkeypatch):
    monkeypatch.setattr(samples, "MOST_UNSIZED", 100)
    assert (taken(open_samples(Endless(), limit=3).unlimited(), 10) // 10).tolist() == list(range(10))
