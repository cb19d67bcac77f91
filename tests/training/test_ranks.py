"""Two ranks against one process."""

import pytest
import torch
from torch import multiprocessing

from snn_deploy.training.loop import fit
from snn_deploy.training.recipe import Recipe
from tests.training.test_loop import network, stripes

RECIPE = Recipe(epochs=2, batch_size=15, optimiser="sgd", learning_rate=0.1)


def without_batch_statistics():
    """Without batch norm and random splits, how a batch is divided cannot matter."""
    model = network(shift_random=False, threshold=0.1)
    for module in model.modules():
        if hasattr(module, "norm"):
            module.norm = torch.nn.Identity()
    return model


def train_as_rank(rank, folder):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    models = without_batch_statistics(), network()
    losses = [fit(model, stripes(), RECIPE) for model in models]
    torch.save((losses[0], *(model.state_dict() for model in models)), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_uneven_shares_of_a_batch_give_the_update_of_the_whole(tmp_path):
    multiprocessing.spawn(train_as_rank, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    alone = without_batch_statistics()
    torch.testing.assert_close(
        first[:2], (fit(alone, stripes(), RECIPE), alone.state_dict()), rtol=1e-4, atol=1e-5
    )
    assert not torch.equal(alone.stem.conv.weight, without_batch_statistics().stem.conv.weight)
