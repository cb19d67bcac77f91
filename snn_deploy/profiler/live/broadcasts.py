"""A matrix product that is written as `(x[:, None] * weights).sum(-1)`."""

import torch
from torch import Tensor

from snn_deploy.profiler.live import arithmetic, layers
from snn_deploy.profiler.live.batch_axis import shifted
from snn_deploy.profiler.live.synapses import FanOut, record_synapses
from snn_deploy.profiler.live.tags import TensorTag
from snn_deploy.profiler.live.tracker import TaggedCall


def multiply(call: TaggedCall) -> None:
    arithmetic.multiply(call)
    value = call.values[0]
    spread = len(call.values) == 1 and call.result.numel() > value.tensor.numel()
    if spread and (product := call.tracker.tags.read(call.result)):
        product.tag.factors = value, call.args[value.tensor is call.args[0]]


def add_up(call: TaggedCall) -> None:
    product = call.values[0]
    shape, (dims, batch_dims) = product.tensor.shape, layers.reduced(call)
    if product.tag.factors is None:
        return layers.reduce(call)
    value, weight = product.tag.factors
    if torch.broadcast_shapes(value.tensor.shape, weight.shape) != shape:
        return layers.reduce(call)

    def arranged(each: Tensor) -> Tensor:
        """With one axis more than the product, so that it is a batch of matrices."""
        return each[(None,) * (len(shape) + 1 - each.ndim)]

    given, used = arranged(value.tensor).shape, arranged(weight != 0)
    spread = [dim for dim, size in enumerate(shape) if given[dim + 1] < size]
    if set(spread) <= set(dims) or not any(given[dim + 1] == used.shape[dim + 1] > 1 for dim in dims):
        return layers.reduce(call)
    fan_out = used.sum([dim + 1 for dim in spread], keepdim=True).double()
    own = shifted(value.batch_dims, len(given) - value.tensor.ndim)
    site = call.tracker.site("linear")
    record, _ = record_synapses(call, site, value, arranged, own, FanOut(fan_out, 0))
    record.dense = record.connections = product.tensor.numel()
    record.synapses = int(fan_out.expand(given).sum())
    call.tracker.call.broadcast_weights.add(site.path)
    return call.store(TensorTag(before_neurons=value.tag.before_neurons), batch_dims=batch_dims)


BROADCASTS = {"mul": multiply, "sum": add_up, "mean": add_up}
