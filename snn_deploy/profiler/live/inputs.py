"""Tags the tensors that a model is called with: spikes or analog, and where the batch axis may be."""

from dataclasses import dataclass

from torch import Tensor
from torch.utils._pytree import tree_leaves

from snn_deploy.data.values import Values
from snn_deploy.ir import Layout, Signal
from snn_deploy.profiler.live import spike_sums
from snn_deploy.profiler.live.batch_axis import BatchDim, BatchDims
from snn_deploy.profiler.live.records import LayerSite
from snn_deploy.profiler.live.tags import Lineage, Spikes, TensorTag
from snn_deploy.profiler.live.tracker import TagTracker
from snn_deploy.watch.storage import has_storage


@dataclass(frozen=True, kw_only=True)
class InputSpec:
    """What is known of the model's input. What is None is inferred from what the model does."""

    layout: Layout | None = None
    steps: int | None = None
    frames: int | None = None  # the length of its time axis, if that is not `steps`
    temporal: bool | None = None
    sliced: bool = False  # as in `Feeding`
    signal: Signal | None = None

    def batch_dims(self, x: Tensor) -> BatchDims:
        """The candidates for the batch axis of the first input."""
        match self.layout:
            case None:
                second = BatchDim(1, 1, x.shape[1]) if x.ndim > 2 else None
                return BatchDim(0, 1, len(x) if x.ndim > 1 else 1), second
            case Layout.MERGED | Layout.BATCH_MERGED:
                steps = self.frames or self.steps or 1
                inner = steps if self.layout is Layout.BATCH_MERGED else 1
                return BatchDim(0, inner, max(len(x) // steps, 1)), None
            case Layout.TIME_BATCH if x.ndim > 1:
                return BatchDim(1, 1, x.shape[1]), None
        return BatchDim(0, 1, len(x)), None


class InputTagger:
    """For one call of the model. Its first input sets the candidates for the batch axis of all."""

    def __init__(self, tracker: TagTracker, spec: InputSpec) -> None:
        self._tracker, self._spec = tracker, spec
        self._batch_dims: BatchDims = ()
        self._tagged = 0

    def tag(self, arguments: object) -> None:
        tensors = [x.detach() for x in tree_leaves(arguments) if isinstance(x, Tensor) and x.ndim]
        for x in sorted(tensors, key=lambda each: each.ndim == 1):  # lengths or labels are never the first
            if has_storage(x) and x.numel():
                self._tag(x)

    def _tag(self, x: Tensor) -> None:
        tags, call = self._tracker.tags, self._tracker.call
        first = not self._batch_dims
        if first:
            self._batch_dims = self._spec.batch_dims(x)
            call.samples = tuple(batch.samples if batch else 0 for batch in self._batch_dims)
            call.input_shape = tuple(x.shape)
        known = tags.read(x)
        if known and not known.tag.lineage.is_data:
            return  # a state that the caller hands back
        if self._tracker.state:
            self._tracker.state.see_input(x)
        tag = TensorTag(Lineage(is_data=True, before_neurons=not self._spec.temporal), call=call.number)
        if first or (x.ndim > 1 and x.any()):  # not lengths, or an initial state of zeros
            call.inputs += 1
        # Two inputs may be slices of one storage, which has one tag.
        beside_analog = known is not None and known.tag.call == call.number and not known.tag.spikes
        said_to_be_analog = first and self._spec.signal is Signal.ANALOG
        if not (beside_analog or said_to_be_analog or x.is_complex()):
            tag.spikes = self._as_events(x)
            tag.lineage.made_of_spikes = tag.spikes is not None
        call.spiking_input |= first and tag.spikes is not None
        batch_dims = tuple(batch and _matched(batch, x) for batch in self._batch_dims)
        if tag.spikes:
            site = LayerSite("", "train", (self._tagged,))
            call.trains.append(self._tracker.firings(site, x, batch_dims))
            tag.spikes.sources = {site: 1}
        self._tagged += 1
        tags.put(x, tag, batch_dims, [spike_sums.fresh(x)] if tag.spikes else [])

    def _as_events(self, x: Tensor) -> Spikes | None:
        """Whole numbers may be events. Whether they come over time shows only once the model has run."""
        if x.is_floating_point() and x.frac().any():
            return None
        low, high = map(float, x.float().aminmax())
        if self._spec.signal is not Signal.SPIKES and (low < 0 or high > 1):
            values = Values.of(x.cpu().double().numpy())
            if values.signal is Signal.ANALOG:
                return None
            if values.signal is None and x.ndim > 1:  # not lengths
                self._tracker.call.unsure_of_events = values
        return Spikes(whole=True, counts_itself=low >= 0, binary=low >= 0 and high <= 1, holds_events=True)


def _matched(batch: BatchDim, x: Tensor) -> BatchDim | None:
    """Where a candidate for the batch axis lies in any of the inputs. One sample needs no following."""
    if batch.samples == 1:
        return None
    if batch.dim < x.ndim and x.shape[batch.dim] % (batch.samples * batch.inner) == 0:
        return batch
    return BatchDim(x.shape.index(batch.samples), 1, batch.samples) if batch.samples in x.shape else None
