"""Where in a model something happens: the path of its module, and the place in the source."""

from collections.abc import Iterator

from torch import nn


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
