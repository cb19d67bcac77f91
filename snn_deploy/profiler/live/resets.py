"""Notices a reset in place between two calls, such as `v.zero_()`, which no dispatch mode sees."""

from torch import Tensor, nn

from snn_deploy.profiler.live.tags import TagTable

_SEQUENCES = (list, tuple)


class HeldState:
    """The tagged tensors that a model's modules hold after a call, with a checksum of each."""

    def __init__(self, model: nn.Module, tags: TagTable) -> None:
        self._tags = tags
        held = [x for module in model.modules() for x in (*vars(module).values(), *module._buffers.values())]
        held += [x for each in held if isinstance(each, _SEQUENCES) for x in each]
        self._checksums = [(x, _checksum(x)) for x in held if isinstance(x, Tensor) and tags.read(x)]

    def forget_if_reset(self) -> None:
        """Untag what has changed since. A state that was already zero goes with the rest."""
        changed = [_checksum(x) != before for x, before in self._checksums]
        if any(changed):
            for (x, _), differs in zip(self._checksums, changed, strict=True):
                if differs or not x.any():
                    self._tags.drop(x)


def _checksum(x: Tensor) -> str:
    return repr(x.detach().sum().item())  # as text, a NaN equals itself
