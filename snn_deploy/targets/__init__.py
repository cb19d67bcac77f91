"""What a target's author imports, beside `snn_deploy.ir`."""

from snn_deploy.data.preprocessing import Preprocessing
from snn_deploy.integers import IntegerNetwork, QuantisedLayer, Rounding
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import Blocker, DeployError, Refusal, VerificationError
from snn_deploy.messages.progress import log
from snn_deploy.messages.words import counted
from snn_deploy.passes.pipeline import FOLD, LOWER_SHIFTS, TO_STREAM, Condition, Pass, run_passes
from snn_deploy.targets.printing import ProgramTarget
from snn_deploy.targets.target import Job, Target, Written, load_target

__all__ = [
    "FOLD",
    "LOWER_SHIFTS",
    "TO_STREAM",
    "Blocker",
    "Condition",
    "DeployError",
    "IntegerNetwork",
    "Job",
    "Pass",
    "Preprocessing",
    "ProgramTarget",
    "QuantisedLayer",
    "Refusal",
    "Rounding",
    "Target",
    "VerificationError",
    "Written",
    "counted",
    "load_target",
    "log",
    "run_passes",
    "warn",
]
