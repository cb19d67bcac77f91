"""From a model and a budget to cheaper weights for the same model."""

from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from torch import Tensor, nn

from snn_deploy import ir
from snn_deploy.api.live_profiling import count_live
from snn_deploy.api.pricing import Pricing, ProfileRequest
from snn_deploy.api.profiling import profile
from snn_deploy.data import Samples, distributed, open_samples
from snn_deploy.data.classes import Classes
from snn_deploy.data.scoring import Predict
from snn_deploy.deployment.request import Request, target_request
from snn_deploy.engine.sequence import choose_device
from snn_deploy.engine.torch_settings import torch_defaults
from snn_deploy.files import atomic_output, check_output
from snn_deploy.frontends.checkpoint import load_checkpoint, save_checkpoint
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.keywords import public
from snn_deploy.messages.validation import described, type_checked
from snn_deploy.nn.zoo.network import Network
from snn_deploy.plugins.options import files_among
from snn_deploy.plugins.registry import applicable
from snn_deploy.profiler.result import Profile
from snn_deploy.settling.models import Settled
from snn_deploy.settling.said import Said
from snn_deploy.targets import load_target
from snn_deploy.training.recipe import Recipe
from snn_deploy.training.resume import state_file_of
from snn_deploy.tuning import obstacles
from snn_deploy.tuning.budgets import Resource, budget_of
from snn_deploy.tuning.copies import Copies, is_of_the_zoo
from snn_deploy.tuning.measuring import Gauge
from snn_deploy.tuning.result import BudgetMissed, Tuning
from snn_deploy.tuning.tuner import Tuner, Wishes
from snn_deploy.watch.settings import Settings
from snn_energy import DEFAULT_TABLE, CostTable

USUAL_LIMIT = 2  # points
FIRMWARE = "c"  # whose flash and instructions are meant where no target is given
SAFETENSORS, SUFFIXES = ".safetensors", (".safetensors", ".pt", ".pth")


@public
@torch_defaults()
@type_checked
def tune(
    model: nn.Module | str | Path,
    data: Any,
    path: str | Path | None = None,
    *,
    energy: str | float | None = None,
    flash: str | float | None = None,
    instructions: str | float | None = None,
    bits: int | None = None,
    target: str | None = None,
    settings: Settings = (),
    max_loss: float | None = None,
    test_data: Any = None,
    convention: str | None = None,
    static_layers: str | None = None,
    tech: str | Path | CostTable = DEFAULT_TABLE,
    method: Literal["distil", "rte"] = "distil",
    eps: float | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    device: str | torch.device = "cpu",
    resume: bool = False,
    force: bool = False,
    classes: Classes = None,
    predict: Predict | str | None = None,
    steps: int | None = None,
    layout: str | None = None,
    temporal: bool | None = None,
    input_kind: str | None = None,
    seed: int = 0,
    output: int | str | None = None,
    call: Settings = (),
    divide_by: float | None = None,
    **options: Any,
) -> Tuning:
    """Train a copy of `model` on `data` to a budget. The result has it as `model`; `path` gets its weights.

        small = tune(net, (x, y), energy="0.25x", bits=4).model

    `model` is a module, or the path of a checkpoint that `train` wrote.
    `energy`, `flash` and `instructions` are sizes, as "250nJ", "16KB" and "1.2M", or shares of today's, as
    "0.3x". Energy is counted as by `profile`. A `target` puts its integers in the loop, and `options` are
    its own. `settings`, such as {"T": 2}, change the copy alone. `method` "rte" keeps it robust within `eps`.
    Raises a `DeployError` with exit code 3, and the `result` so far, if the budget is not met within
    `max_loss` points, by default 2, on a part of `data` that is held out. `test_data` is only reported.
    `classes` and `predict` are as for `simulate`, and the options from `steps` on as for `capture`.
    """
    said = Said.among(locals())
    inputs, record = [model, data, test_data, tech, predict, *files_among(options)], None
    if isinstance(model, str | Path) and Path(model).suffix.lower() == SAFETENSORS:
        checkpoint = load_checkpoint(model)
        model, record = checkpoint.model, checkpoint.preprocessing
    if not isinstance(model, nn.Module):
        raise DeployError(
            f"only a torch.nn.Module or a checkpoint of ours can be tuned, not {described(model)}"
        )
    asked = {Resource.ENERGY: energy, Resource.FLASH: flash, Resource.INSTRUCTIONS: instructions}
    budgets = {resource: budget_of(resource, size) for resource, size in asked.items() if size is not None}
    only_wins_back = not (budgets or bits or settings)
    if bits is not None and not 2 <= bits <= 8:
        raise DeployError(f"--bits must be from 2 to 8, not {bits}")
    if only_wins_back and not target:
        raise DeployError("give a budget: --energy, --flash, --instructions or --bits; or --target or --set")
    if max_loss is not None and not max_loss >= 0:
        raise DeployError(f"--max-loss must be a number of points from 0 up, not {max_loss}")
    request = _integers(target, budgets.keys() - {Resource.ENERGY}, options)
    gauge = Gauge(_EnergyCount(convention, tech, static_layers), request)
    limit = max_loss if max_loss is not None else inf if only_wins_back else USUAL_LIMIT
    wishes = Wishes(
        budgets=budgets,
        bits=bits and int(bits),
        max_loss=None if limit == inf else float(limit),
        training=_training(method, eps, epochs=epochs, batch_size=batch_size, learning_rate=lr, seed=seed),
        device=choose_device(device),
    )
    state_file = _state_file(model, path, inputs, resume, force)
    reading: dict[str, Any] = {"divide_by": divide_by, "classes": classes, "predict": predict}
    samples, tests = (None if each is None else open_samples(each, **reading) for each in (data, test_data))
    if samples is None:
        raise DeployError("tuning trains the model, so it needs data")
    copies = Copies(model, samples, said, record)
    tuner = Tuner(copies, gauge, wishes)
    result = tuner.run(state_file, resume, tests)
    try:
        _judge(result, tuner.limits, by_default=max_loss is None)
    except BudgetMissed:
        _forget(state_file)
        raise
    obstacles.warn_of_test_data(result, budgets)
    if path is None:
        return result
    if distributed.rank() == 0:
        _write(result, copies, Path(path), force)
    _forget(state_file)
    return replace(result, output=str(path))


class _EnergyCount:
    def __init__(
        self, convention: str | None, tech: str | Path | CostTable, static_layers: str | None
    ) -> None:
        self._pricing = Pricing(convention, tech, None, static_layers)
        self._options: dict[str, Any] = {"convention": convention, "static_layers": static_layers}

    def __call__(self, network: ir.Graph | Settled, samples: Samples) -> Profile:
        if isinstance(network, ir.Graph):
            return profile(network, samples, tech=self._pricing.table, **self._options)
        return count_live(network, ProfileRequest(samples, self._pricing, None, torch.device("cpu"), None))


def _integers(name: str | None, measured: set[Resource], options: dict[str, Any]) -> Request | None:
    """The target in its integers. It must be able to give what is to be `measured`."""
    if name is None and not measured:
        applicable(options, (), "tuning without --target")
        return None
    target = load_target(name := name or FIRMWARE, **options)
    precision = next((each for each in target.precisions if each != "float"), None)
    if precision is None:
        raise DeployError(
            f"{name} holds the network in float, so there is nothing to tune for; leave out --target"
        )
    if measured and not target.savings.estimate:
        raise DeployError(f"{name} measures no {min(measured)}; that budget is for --target {FIRMWARE}")
    return target_request(name, options, precision)


def _training(method: str, eps: float | None, **given: Any) -> dict[str, Any]:
    if method == "rte":
        given |= {"method": method, "eps": eps}
    elif eps is not None:
        raise DeployError("--eps is the radius of an attack, so it needs --method rte")
    given = {name: value for name, value in given.items() if value is not None}
    return Recipe.checked(given, "tuning options").model_dump(include=set(given))


def _state_file(
    model: nn.Module, path: str | Path | None, inputs: list[Any], resume: bool, force: bool
) -> Path | None:
    """Checks first that the weights can be written."""
    if path is None:
        if resume:
            raise DeployError("a run is resumed from the state beside its weights, so give their path")
        return None
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES or Path(path).is_dir():
        raise DeployError(
            f"the weights must be a file whose name ends in {' or '.join(SUFFIXES)}, not {path}"
        )
    others = [key for key, value in model.state_dict().items() if not isinstance(value, Tensor)]
    if others and suffix == SAFETENSORS:
        raise DeployError(
            f"the model saves {others[0]}, which is no tensor; write a .pt file, which can hold it"
        )
    check_output(path, inputs, force=force, weights=True)
    return state_file_of(Path(path), resume)


def _judge(result: Tuning, limits: obstacles.Limits, by_default: bool) -> None:
    """A limit that holds only `by_default` lets one prediction pass, which is many points of few samples."""
    chosen = result.chosen
    is_one_sample = chosen.accuracy is not None and round(chosen.points * result.samples["held_out"]) <= 100
    too_lossy = result.max_loss is not None and chosen.points > result.max_loss
    if not chosen.within_budget or (too_lossy and not (by_default and is_one_sample)):
        raise BudgetMissed(obstacles.why_missed(result, limits), result)
    if result.max_loss is None and by_default and chosen.points > USUAL_LIMIT:
        warn(
            f"The integers of {result.target} still lose {chosen.points:.1f} points on the held-out samples."
        )


def _write(result: Tuning, copies: Copies, path: Path, force: bool) -> None:
    model, is_safetensors = result.model, path.suffix.lower() == SAFETENSORS
    if is_safetensors and isinstance(model, Network) and is_of_the_zoo(model):
        record = {"tuned": result.budget, **result.recipe, "preprocessing": copies.preprocessing}
        save_checkpoint(path, model, record, force)
        return
    with atomic_output(path, force) as draft:
        if is_safetensors:  # a shared weight is stored under each of its names, as `strict=True` wants
            tensors = {key: value.clone().contiguous() for key, value in model.state_dict().items()}
            draft.write_bytes(safetensors.torch.save(tensors))
        else:
            torch.save(model.state_dict(), draft)


def _forget(state_file: Path | None) -> None:
    if state_file and distributed.rank() == 0:
        state_file.unlink(missing_ok=True)
