"""How the data reaches a model, what its time is, and how its output is scored. `settling` works it out."""

from snn_deploy.reading.ambiguity import Ambiguous, Choice
from snn_deploy.reading.parts import Evidence, Part, Reading

__all__ = ["Ambiguous", "Choice", "Evidence", "Part", "Reading"]
