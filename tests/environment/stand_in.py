"""A torch device that behaves as an accelerator does, and computes on the CPU.

Its tensors have storage of their own, do not mix with the CPU's, and are never float64, as on MPS. Recurrent
cells are fused, as on CUDA. Torch cannot forget a device, so import this only in a process of its own.
"""

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=0):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=0):
        torch.set_rng_state(state)


_setup_privateuseone_for_python_backend("card", Backend())
DEVICE, CPU = torch.device("card", 0), torch.device("cpu")
_memory = []  # a storage that is made from a pointer owns nothing


def _storage(like, device):
    storage = like.untyped_storage()
    return torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())


def _point(tensor, at, device):
    place = _storage(at, device), at.storage_offset(), at.shape, at.stride()
    aten.set_.source_Storage_storage_offset._op_dk(torch.DispatchKey.CPU, tensor, *place)
    return tensor


def on_host(x):
    """The same memory, as a tensor of the CPU."""
    return x if x.is_cpu else _point(torch.empty(0, dtype=x.dtype, device=CPU), x, CPU)


def on_card(x, tensor=None):
    if x.dtype is torch.float64:
        raise TypeError("the card has no float64")
    _memory.append(x)
    return _point(torch._C._acc.create_empty_tensor((0,), x.dtype) if tensor is None else tensor, x, DEVICE)


def _lent(value):
    if isinstance(value, torch.device):
        return CPU
    if not isinstance(value, torch.Tensor):
        return value
    # An empty one may be an `out`, which the call resizes.
    return on_host(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype, device=CPU)


def _rewrapped(declared, value):
    """A number that torch has wrapped in a tensor reaches Python as a number again."""
    if isinstance(declared.type, torch.TensorType) and isinstance(value, int | float):
        return torch.tensor(value, device=CPU)
    return value


def _compute(operator, *args, **kwargs):
    if operator.is_view or operator.overloadpacket is aten.set_:
        return operator._op_dk(torch.DispatchKey.CPU, *args, **kwargs)
    args = tuple(map(_rewrapped, operator._schema.arguments, args))
    given = tree_leaves((args, kwargs))
    takes_host_indices = "index" in operator.name()
    for x in given:
        if (
            isinstance(x, torch.Tensor)
            and x.is_cpu
            and x.ndim
            and not (takes_host_indices and x is not args[0])
        ):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operator.name()}")
    lent = tree_map(_lent, (args, kwargs))
    originals = {id(twin): x for twin, x in zip(tree_leaves(lent), given, strict=True)}

    def returned(result):
        original = originals.get(id(result))
        if original is not None and original.numel():
            return original
        return on_card(result, original)

    return tree_map_only(torch.Tensor, returned, operator(*lent[0], **lent[1]))


def _copy(source, target, non_blocking=False):
    on_host(target).copy_(on_host(source) if isinstance(source, torch.Tensor) else source)
    return target


def _convolution_backward(gradient, x, weight, *rest):
    return _compute(aten.convolution_backward.default, gradient, x, weight, [gradient.shape[1]], *rest)


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = sum(each for each in (from_input, input_bias, from_hidden, hidden_bias) if each is not None)
    enter, keep, new, show = gates.chunk(4, 1)
    cell = F.sigmoid(keep) * cell + F.sigmoid(enter) * F.tanh(new)
    return F.sigmoid(show) * F.tanh(cell), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    x = (from_input if input_bias is None else from_input + input_bias).chunk(3, 1)
    h = (from_hidden if hidden_bias is None else from_hidden + hidden_bias).chunk(3, 1)
    new = F.tanh(x[2] + F.sigmoid(x[0] + h[0]) * h[2])
    return torch.lerp(new, hidden, F.sigmoid(x[1] + h[1])), new


_any, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_any.fallback(_compute, "PrivateUse1")
for name, kernel in {
    "_copy_from": _copy,
    "convolution_overrideable": lambda *args: _compute(aten.convolution.default, *args),
    "convolution_backward_overrideable": _convolution_backward,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
}.items():
    _aten.impl(name, kernel, "PrivateUse1")


def _cloned(storage, clone=torch.UntypedStorage.clone):
    """For `deepcopy`: the card has no allocator."""
    if storage.device != DEVICE:
        return clone(storage)
    there = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    _memory.append(copy := clone(there))
    return torch._C._construct_storage_from_data_pointer(copy.data_ptr(), DEVICE, copy.nbytes())


torch.UntypedStorage.clone = _cloned
