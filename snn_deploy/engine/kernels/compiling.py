"""For kernels that are written for numba: how they are compiled, cached and given threads."""

from collections.abc import Callable
from typing import Any

import numba
import torch


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, with `numba.prange` loops spread over as many threads as torch has."""
    try:
        compiled = numba.njit(function, parallel=True, cache=True)
    except RuntimeError:  # neither the package's folder nor the user's cache can be written
        compiled = numba.njit(function, parallel=True)

    def run(*arguments: Any) -> Any:
        threads = torch.get_num_threads()
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        if torch.get_num_threads() != threads:  # numba resets OpenMP as it starts
            torch.set_num_threads(threads)
        try:
            return compiled(*arguments)
        except OSError:  # it was compiled, but the disk had no room to cache it
            return compiled(*arguments)

    return run
