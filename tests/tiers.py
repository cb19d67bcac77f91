import pytest


def partly_slow(values, quick_every):
    """Parameters of which every n-th runs in `make test`, and the others in `make test-slow`."""
    return [
        pytest.param(value, marks=pytest.mark.slow if index % quick_every else ())
        for index, value in enumerate(values)
    ]
