import pytest


def slow_except(cases, *quick):
    """The cases for `parametrize`: the `quick` ones run in `make test`, and the rest in `make test-slow`."""
    cases = list(cases)
    assert all(case in cases for case in quick)
    return [
        case
        if case in quick
        else pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.slow)
        for case in cases
    ]


def partly_slow(values, quick_every):
    """Parameters of which every n-th runs in `make test`, and the others in `make test-slow`."""
    return [
        pytest.param(value, marks=pytest.mark.slow if index % quick_every else ())
        for index, value in enumerate(values)
    ]
