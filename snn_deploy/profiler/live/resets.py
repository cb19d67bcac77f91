"""A reset in place, such as `v.zero_()` between two calls, happens where no counting sees it."""

from torch import Tensor, nn

from snn_deploy.profiler.live.tags import TagTable


class HeldState:
    """The tensors that a model keeps from a call, as that call left them."""

    def __init__(self, model: nn.Module, tags: TagTable) -> None:
        owners = (each for module in model.modules() for each in (vars(module), module._buffers))
        held = (each for owner in owners for each in owner.values())
        flat = (x for each in held for x in (each if isinstance(each, list | tuple) else (each,)))
        self._tags = tags
        self._sums = [(x, _checksum(x)) for x in flat if isinstance(x, Tensor) and tags.read(x)]

    def forget_if_reset(self) -> None:
        """What was zero already is reset with the rest."""
        changed = [_checksum(x) != before for x, before in self._sums]
        if any(changed):
            for (x, _), differs in zip(self._sums, changed, strict=True):
                if differs or not x.any():
                    self._tags.drop(x)


def _checksum(x: Tensor) -> str:
    return repr(x.detach().sum().item())  # as text, a NaN equals itself
