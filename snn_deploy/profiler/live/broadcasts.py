"""A matrix product that is written as `(x[:, None] * weights).sum(-1)`."""

import torch
from torch import Tensor

from snn_deploy.profiler.live import arithmetic, layers
from snn_deploy.profiler.live.batch_axis import shifted
from snn_deploy.profiler.live.fan_outs import FanOut
from snn_deploy.profiler.live.synapses import WeightedInput
from snn_deploy.profiler.live.tagged_call import TaggedCall
from snn_deploy.profiler.live.tags import BroadcastProduct, TensorTag


def multiply(call: TaggedCall) -> None:
    arithmetic.multiply(call)
    value = call.values[0]
    spread = len(call.values) == 1 and call.result.numel() > value.tensor.numel()
    if spread and (product := call.tracker.tags.read(call.result)):
        product.tag.product = BroadcastProduct(value, call.other_operand(value))


def add_up(call: TaggedCall) -> None:
    product = call.values[0]
    shape, (dims, batch_dims) = product.tensor.shape, layers.reduced(call)
    if product.tag.product is None:
        return layers.reduce(call)
    value, weight = product.tag.product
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
    record = WeightedInput(call, site, value, own, FanOut(fan_out, 0), arranged).record
    record.dense = record.connections = product.tensor.numel()
    record.synapses = int(fan_out.expand(given).sum())
    call.tracker.call.broadcast_weights.add(site.path)
    return call.store(TensorTag(before_neurons=value.tag.before_neurons), batch_dims=batch_dims)


BROADCASTS = {"mul": multiply, "sum": add_up, "mean": add_up}
