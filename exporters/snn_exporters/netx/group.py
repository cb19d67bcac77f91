"""The fields of one HDF5 group as whole numbers and text, with errors that name the place."""

from dataclasses import dataclass

import numpy as np

from snn_deploy import ir
from snn_deploy.targets import DeployError
from snn_exporters.hdf5 import Tree

NEARLY_WHOLE = 1e-3  # SLAYER scales its integers back in float32


@dataclass(frozen=True)
class NetxGroup:
    """`warnings` gains a sentence wherever a value is not taken as it stands."""

    tree: Tree
    place: str
    warnings: list[str]

    def __contains__(self, key: str) -> bool:
        return key in self.tree

    def error(self, fault: str) -> DeployError:
        return DeployError(f"{self.place} {fault}")

    def warn(self, text: str) -> None:
        self.warnings.append(f"{self.place} {text}")

    def subgroup(self, key: str) -> "NetxGroup":
        if not isinstance(found := self.tree.get(key), dict):
            raise self.error(f"has no group {key!r}; the file is damaged, or is no NetX file")
        return NetxGroup(found, self.place, self.warnings)

    def text(self, key: str) -> str:
        found = self.tree.get(key)
        if isinstance(found, np.ndarray) and found.size == 1:
            found = found.item()
        if not isinstance(found, str):
            raise self.error(f"has no text in its {key}")
        return found

    def integers(self, key: str, low: int, high: int) -> np.ndarray:
        found = self.tree.get(key)
        if not isinstance(found, np.ndarray) or found.dtype.kind not in "buif" or not found.size:
            raise self.error(f"has no numbers in its {key}")
        if not low <= float(found.min()) <= float(found.max()) <= high:
            raise self.error(
                f"has {float(found.min()):g} to {float(found.max()):g} in its {key}; "
                f"the range is {low:,} to {high:,}"
            )
        if found.dtype.kind != "f":
            return found.astype(np.int32)
        if np.abs(found - np.rint(found)).max() <= NEARLY_WHOLE:
            return np.rint(found).astype(np.int32)
        self.warn(f"has fractions in its {key}. They are cut off, as lava-dl's loader does.")
        return found.astype(np.int32)

    def integer(self, key: str, low: int, high: int, default: int | None = None) -> int:
        if key not in self and default is not None:
            return default
        if (found := self.integers(key, low, high)).size > 1:
            raise self.error(f"has {found.size:,} values of {key}; a layer may have one")
        return int(found.item())

    def pair(self, key: str, low: int, high: int) -> ir.Shape:
        """For the height and the width. A missing field is `low`."""
        found = self.integers(key, low, high).ravel() if key in self else np.array([low])
        if len(found) > 2:
            raise self.error(f"has {len(found):,} values of {key}; a map has two axes")
        return int(found[0]), int(found[-1])
