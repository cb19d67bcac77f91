"""Results in a notebook. The views are in `report.notebook`, which builds on the results."""

from functools import singledispatch


@singledispatch
def notebook_view(result: object) -> str | None:
    """HTML. Where there is none, a notebook shows the `repr`."""
    return None


class Shown:
    def _repr_html_(self) -> str | None:
        return notebook_view(self)
