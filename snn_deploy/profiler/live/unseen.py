"""Values that a kernel outside PyTorch wrote. They have no tag, and yet are no constants."""

from collections.abc import Iterable
from weakref import WeakSet

from torch import Tensor, UntypedStorage

from snn_deploy.watch.aten import is_dense

_BLANKS = frozenset(
    "empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros".split()  # noqa: SIM905
)


class UnseenWrites:
    """A kernel is given a blank tensor to fill. If that holds values and no call wrote them, it was one."""

    def __init__(self) -> None:
        self._blank, self._written = WeakSet[UntypedStorage](), WeakSet[UntypedStorage]()

    def see(self, name: str, read: Iterable[Tensor], results: Iterable[Tensor]) -> None:
        """A call on tensors without a tag."""
        storages = [x.untyped_storage() for x in results if is_dense(x)]
        if name in _BLANKS:
            self._blank.update(storages)
            return
        self._blank.difference_update(storages)
        if any(map(self.reach, read)):
            self._written.update(storages)

    def reach(self, x: Tensor) -> bool:
        if not is_dense(x):
            return False
        storage = x.untyped_storage()
        return storage in self._written or (storage in self._blank and bool(x.any()))
