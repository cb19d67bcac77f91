"""How well outputs meet their labels: accuracy for classes, MSE and R² for float targets."""

from dataclasses import dataclass

import numpy as np

from snn_deploy import ir


@dataclass(frozen=True)
class Score:
    """What does not apply is None. `r2` is the mean over the output's values, each about its own mean."""

    accuracy: float | None = None
    mse: float | None = None
    r2: float | None = None


def predictions(graph: ir.Graph, output: np.ndarray) -> np.ndarray:
    return np.asarray(graph.scores(output).argmax(axis=1))


def score(graph: ir.Graph, output: np.ndarray, y: np.ndarray | None) -> Score:
    """`output` is what the model returns, sample-first. Integer `y` are classes; float `y` are targets."""
    if y is None:
        return Score()
    if y.dtype.kind != "f":
        return Score(accuracy=float(np.mean(predictions(graph, output) == y)))
    found, wanted = _columns(graph, output, y)
    errors, spreads = np.square(found - wanted).mean(0), wanted.var(0)
    varying = spreads > 0
    r2 = float(np.mean(1 - errors[varying] / spreads[varying])) if varying.any() else None
    return Score(mse=float(errors.mean()), r2=r2)


def _columns(graph: ir.Graph, output: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A row for each sample, or for each step of each where the targets have steps."""
    if y.size != output.size:
        output = graph.scores(output)
    elif graph.readout is ir.Readout.STEPS and graph.output_layout is ir.Layout.TIME_LAST and not graph.head:
        output, y = (np.moveaxis(each.reshape(output.shape), -1, 1) for each in (output, y))
    return output.reshape(-1, graph.classes).astype(float), y.reshape(-1, graph.classes).astype(float)
