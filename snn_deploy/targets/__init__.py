"""What the author of a target or a reader imports, beside `snn_deploy.ir`."""

from snn_deploy.data import Samples
from snn_deploy.data.feeding import spread_batch
from snn_deploy.data.preprocessing import Preprocessing, StoredPreprocessing
from snn_deploy.engine.batching import samples_to_keep
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.engine.verify import Mismatch, find_mismatch
from snn_deploy.files.trial_reader import check_heaps
from snn_deploy.integers import IntegerNetwork, QuantisedLayer, Rounding
from snn_deploy.messages.diagnostics import apart, collecting, warn
from snn_deploy.messages.errors import Blocker, DeployError, Refusal, VerificationError
from snn_deploy.messages.progress import log
from snn_deploy.messages.words import counted
from snn_deploy.passes.fold import foldable
from snn_deploy.passes.pipeline import FOLD, LOWER_SHIFTS, TO_STREAM, Condition, Pass, run_passes
from snn_deploy.passes.spikes_only import CellOutput, LogicNeuron, Rewritten, SpikesOnly
from snn_deploy.reading import Ambiguous, Choice
from snn_deploy.targets.printing import ProgramTarget
from snn_deploy.targets.savings import Savings, WeightCost, WeightedLayer
from snn_deploy.targets.streams import Stream
from snn_deploy.targets.target import Job, Target, Written, load_target
from snn_deploy.targets.work import AddedNeurons, SynapticWork, WorkCounter

__all__ = [
    "FOLD",
    "LOWER_SHIFTS",
    "TO_STREAM",
    "AddedNeurons",
    "Ambiguous",
    "Blocker",
    "CellOutput",
    "Choice",
    "Condition",
    "DeployError",
    "IntegerNetwork",
    "Job",
    "LogicNeuron",
    "Mismatch",
    "Pass",
    "Preprocessing",
    "ProgramTarget",
    "QuantisedLayer",
    "Refusal",
    "Rewritten",
    "Rounding",
    "Samples",
    "Savings",
    "SequenceEngine",
    "SpikesOnly",
    "StoredPreprocessing",
    "Stream",
    "SynapticWork",
    "Target",
    "VerificationError",
    "WeightCost",
    "WeightedLayer",
    "WorkCounter",
    "Written",
    "apart",
    "check_heaps",
    "collecting",
    "counted",
    "find_mismatch",
    "foldable",
    "load_target",
    "log",
    "run_passes",
    "samples_to_keep",
    "spread_batch",
    "warn",
]
