"""Sharing work between the ranks of a torch.distributed process group, if there is one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from snn_deploy.messages.errors import DeployError

Item = TypeVar("Item")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


@contextmanager
def process_group() -> Iterator[None]:
    """Join the ranks that torchrun started; do nothing in a plain run."""
    if os.environ.get("WORLD_SIZE", "").strip() in ("", "1"):
        yield
        return
    _check_environment()
    # PyPI's torch has NCCL even on a machine with no GPU, where starting it fails.
    with_gpus = dist.is_nccl_available() and torch.cuda.is_available()
    try:
        dist.init_process_group("cpu:gloo,cuda:nccl" if with_gpus else "gloo")
    except (ValueError, RuntimeError) as error:
        raise DeployError(f"cannot join the other ranks: {str(error).splitlines()[0]}") from error
    try:
        yield
    finally:
        dist.destroy_process_group()


def _check_environment() -> None:
    size, own = os.environ["WORLD_SIZE"], os.environ.get("RANK", "")
    cure = "start the command with torchrun, or unset WORLD_SIZE to run alone"
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise DeployError(f"WORLD_SIZE is {size}, but there is no {' or '.join(missing)}; {cure}")
    if not (size.isdecimal() and own.isdecimal() and int(own) < int(size)):
        raise DeployError(f"RANK {own} is not a rank of WORLD_SIZE {size}; {cure}")


def shard(batches: Iterable[Item]) -> Iterator[Item]:
    """This rank's batches. Batches stay whole, so results do not depend on the number of ranks."""
    return islice(batches, rank(), None, world_size())


def gather(value: Item) -> list[Item]:
    """Every rank's `value`, in rank order, on every rank."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def unshard(results: list[Item]) -> list[Item]:
    """Undo `shard`: from one result for each batch of this rank, those of all batches in order."""
    shards = gather(results)
    return [shards[i % len(shards)][i // len(shards)] for i in range(sum(map(len, shards)))]
