"""Be told when each module of a model is entered and left. The model's own hooks stay as they are."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

Enter = Callable[[nn.Module, tuple[Any, ...]], None]
Leave = Callable[[nn.Module, tuple[Any, ...], Any], None]


@contextmanager
def following_calls(model: nn.Module, enter: Enter, leave: Leave) -> Iterator[None]:
    """They are told of other models' modules too. A call that fails is left with None."""
    own_call = type(model).__call__

    def hooked(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if module is not model:
            return own_call(module, *args, **kwargs)
        output = None
        enter(module, args)
        try:
            return (output := own_call(module, *args, **kwargs))
        finally:
            leave(module, args, output)

    with ExitStack() as stack:
        stack.enter_context(register_module_forward_pre_hook(enter))
        stack.enter_context(register_module_forward_hook(leave, always_call=True))
        if own_call is not nn.Module.__call__:  # it may pass the hooks by, as Rockpool's containers do
            stack.enter_context(patch.object(type(model), "__call__", hooked))
        yield
