"""Where in a model something happens: the path of its module, and the place in the source."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CodeType, FrameType

from torch import Tensor, nn

from snn_deploy.watch.compiled import WRAPPED


def every_path(
    module: nn.Module, path: str = "", above: tuple[int, ...] = ()
) -> Iterator[tuple[str, nn.Module]]:
    """A shared module comes under each of its paths. Some libraries give `modules()` another meaning."""
    yield path, module
    above = (*above, id(module))
    for name, child in module._modules.items():
        if child is not None and id(child) not in above:
            yield from every_path(child, f"{path}.{name}" if path else name, above)


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    """Each module once, under its first path."""
    first: dict[int, tuple[str, nn.Module]] = {}
    for path, module in every_path(model):
        first.setdefault(id(module), (path, module))
    return dict(first.values())


def modules_as_shown(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The same with the paths that users see, in which the model itself goes by the name of its class."""
    for path, module in modules_of(model).items():
        yield path.replace(f".{WRAPPED}", "") or type(model).__name__, module


def parameters_of(model: nn.Module) -> list[Tensor]:
    return _held(model, "_parameters")


def buffers_of(model: nn.Module) -> list[Tensor]:
    return _held(model, "_buffers")


def _held(model: nn.Module, table: str) -> list[Tensor]:
    tensors = (x for module in modules_of(model).values() for x in getattr(module, table).values())
    return list({id(x): x for x in tensors if x is not None}.values())


class SourcePositions:
    """Numbers the places in a function's source, so that the T calls from one place get one number.

    A frame's `f_lasti` would not do: a call moves to another instruction once Python has specialised it.
    """

    def __init__(self, leaves_out: Callable[[FrameType], bool] = lambda frame: False) -> None:
        self._leaves_out = leaves_out
        self._known: dict[int, tuple[CodeType, list[int]]] = {}  # holding the code keeps its id its own

    def of(self, frame: FrameType) -> int:
        _, positions = self._known.get(id(frame.f_code)) or self._read(frame)
        return positions[frame.f_lasti // 2]

    def chain(self, frame: FrameType | None, outermost: FrameType | None) -> list[int]:
        """Those of `frame` and its callers inside `outermost`, but for the functions that it `leaves_out`."""
        known, chain = self._known, []
        while frame is not None and frame is not outermost:
            _, positions = known.get(id(frame.f_code)) or self._read(frame)
            if positions:
                chain.append(positions[frame.f_lasti // 2])
            frame = frame.f_back
        return chain

    def _read(self, frame: FrameType) -> tuple[CodeType, list[int]]:
        code = frame.f_code
        self._known[id(code)] = code, [] if self._leaves_out(frame) else _positions_in(code)
        return self._known[id(code)]


@lru_cache(maxsize=1024)
def _positions_in(code: CodeType) -> list[int]:
    """For each instruction, the first that has the same lines and columns."""
    first = dict[object, int]()
    return [first.setdefault(place, i) for i, place in enumerate(code.co_positions())]
