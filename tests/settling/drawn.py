"""A small network, its data and its labels, each written down in a way that is drawn at random."""

import random
from collections import Counter

import numpy as np
import torch
from torch import nn

SAMPLES = 48
STATIC = ("floats", "pixels", "pixels, divided by the model", "pixels as int64", "marks", "large mean")
SERIES = ("floats", "spikes", "counts", "audio", "video, divided by the model", "large mean")
LAYOUTS = ("tb", "bt", "merged", "batch_merged", "last", "step", "step, state returned", "batch of one")
NEURONS = ("plain", "in place", "fires first", "step 0 apart", "layer by layer", "parallel", "adaptive")
OUTPUTS = ("mean", "last step", "tb", "bt", "bkt", "merged", "list", "with spikes")


class Drawn(nn.Module):
    """`stored` is the data as the user has it, and `given` as the model takes it, with any time on axis 1."""

    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        self.series, self.frames = draw.random() < 0.6, draw.randint(2, 8)
        self.storage = draw.choice(SERIES if self.series else STATIC)
        self.layout = draw.choice(LAYOUTS if self.series else (*LAYOUTS, "b", "b", "b", "b"))
        one_step = self.layout.startswith("step")
        self.neuron = draw.choice(NEURONS[:3] if one_step else NEURONS)
        self.output = "step" if one_step else draw.choice(OUTPUTS)
        loops = self.series and not one_step and self.neuron in NEURONS[:3]
        self.pace = draw.choice(("one", "one", "one", "several a frame", "T - 1")) if loops else "one"
        if self.pace == "T - 1":
            self.frames = max(self.frames, 4)
        self.repeats = draw.randint(2, 3) if self.pace == "several a frame" else 1
        self.steps = self.frames * self.repeats
        self.stored_last = self.series and self.layout == "last" and draw.random() < 0.6
        self.labelled = draw.random() < 0.8
        # Lengths that are equal to T, or to a small batch, are where guesses go wrong.
        inputs, hidden = (draw.choice((max(self.frames, 5), 6, 9, 12)) for _ in range(2))
        classes = draw.choice((3, 4, max(self.frames, 3)))
        torch.manual_seed(seed)
        self.layers = nn.ModuleList([nn.Linear(inputs, hidden), nn.Linear(hidden, hidden)])
        self.out, self.state, self.counts = nn.Linear(hidden, classes), None, None
        self.requires_grad_(False)
        for layer in self.layers:
            layer.weight *= 3
            layer.bias += 0.3
        shape = (SAMPLES, self.frames, inputs) if self.series else (SAMPLES, inputs)
        self._store(draw, np.random.default_rng(seed), shape)
        self.steps_said, self.time_said = draw.random() < 0.2, draw.random() < 0.4

    def __str__(self):
        time = f"{self.frames} frames" if self.series else "static"
        words = time, self.storage, self.layout, self.neuron, self.pace, self.output, self.stored.shape
        return ", ".join(map(str, [*words, f"T={self.steps}", self.stored.dtype, f"labels={self.labelled}"]))

    def _store(self, draw, rng, shape):
        self.divisor, self.own_divisor, self.statistics = 1, 1, {}
        if self.storage == "floats":
            x = rng.standard_normal(shape).astype(draw.choice(("f4", "f8")))
        elif self.storage == "large mean":
            x, self.statistics = 48.137 + 1e-5 * rng.standard_normal(shape), {"mean": 48.137, "std": 1e-5}
        elif self.storage in ("spikes", "marks"):
            x = (rng.random(shape) < 0.4).astype(draw.choice(("u1", "?", "f4", "i8")))
        elif self.storage == "counts":
            x = rng.poisson(0.4, shape).astype(draw.choice(("u1", "i2", "f4")))
        elif self.storage == "audio":
            x, self.own_divisor = (3000 * rng.standard_normal(shape)).astype("i2"), 3000
        else:
            x = rng.integers(0, 256, shape).astype("i8" if "int64" in self.storage else "u1")
            self.divisor, self.own_divisor = (1, 255) if "by the model" in self.storage else (255, 1)
        given = (x / self.divisor - self.statistics.get("mean", 0)) / self.statistics.get("std", 1)
        self.given = torch.tensor(given, dtype=torch.float32)
        self.stored = np.ascontiguousarray(x.swapaxes(1, 2)) if self.stored_last else x
        self.events = self.storage in ("spikes", "counts")

    def laid_out(self, x):
        """As the user's own loop would call the model."""
        if self.layout == "b":
            return x
        x = x if self.series else x[:, None].repeat(1, self.frames, 1)
        match self.layout:
            case "tb" | "step" | "step, state returned":
                return x.transpose(0, 1).contiguous()
            case "merged":
                return x.transpose(0, 1).flatten(0, 1)
            case "batch_merged" | "batch of one":
                return x.flatten(0, 1)
        return x.mT.contiguous() if self.layout == "last" else x

    def as_user(self, x):
        """Scores for each sample, from the calls that the user's own loop makes."""
        if self.layout == "batch of one" and len(x) > 1:
            return torch.cat([self.as_user(sample[None]) for sample in x])
        if self.output != "step":
            return self._scores(self(self.laid_out(x)), len(x))
        self.state, state, outputs = None, None, []
        for frame in self.laid_out(x):
            output, state = (self(frame), None) if self.layout == "step" else self(frame, state)
            outputs.append(output)
        self.state = None
        return torch.stack(outputs).mean(0)

    def truth(self):
        """The labels that the model gets all right, and its operations and spikes under `events`."""
        self.out.bias -= self.as_user(self.given).mean(0)
        self.counts = Counter(ac=0, mac=0, spikes=0, neuron_updates=0)
        scores, counts, self.counts = self.as_user(self.given), self.counts, None
        if not self.series:  # a static layer counts once
            counts["mac"] = int((self.given != 0).sum()) * self.layers[0].out_features
        best, second = scores.topk(2).values.T
        return scores.argmax(1), int((best - second < 1e-4).sum()), counts

    def forward(self, x, state=None):
        x = x / self.own_divisor if self.own_divisor > 1 else x
        if self.output != "step":
            return self._packed(*self._run(self._time_first(x)))
        state = (self.state if self.layout == "step" else state) or self._at_rest(x)
        output, _, state = self._step(self._weigh(0, x), state)
        if self.layout == "step":
            self.state = state
            return output
        return output, state

    def _time_first(self, x):
        match self.layout:
            case "b":
                return x.repeat(self.frames, 1, 1)
            case "bt":
                return x.transpose(0, 1)
            case "merged":
                return x.view(self.frames, -1, x.shape[-1])
            case "batch_merged":
                return x.view(-1, self.frames, x.shape[-1]).transpose(0, 1)
            case "batch of one":
                return x.view(1, -1, x.shape[-1]).transpose(0, 1)
        return x.movedim(-1, 0) if self.layout == "last" else x

    def _at_rest(self, frame):
        return [torch.zeros(*frame.shape[:-1], layer.out_features) for layer in self.layers]

    def _run(self, x):
        if self.neuron in NEURONS[3:]:
            for index in range(2):
                x = self._all_steps(self._weigh(index, x))
            return self._weigh(2, x), x
        state, outputs, trains = self._at_rest(x[0]), [], []
        for frame in x[:-1] if self.pace == "T - 1" else x:
            current = self._weigh(0, frame)
            for _ in range(self.repeats):
                output, spikes, state = self._step(current, state)
                outputs.append(output), trains.append(spikes)
        return torch.stack(outputs), torch.stack(trains)

    def _step(self, current, state):
        state = list(state)
        for index in range(2):
            if self.neuron == "fires first":
                spikes = self._fire(state[index], 0.5)
                state[index] = 0.75 * state[index] + current - 0.5 * spikes
            elif self.neuron == "in place":
                spikes = self._fire(state[index].mul_(0.75).add_(current), 0.5)
                state[index].sub_(0.5 * spikes)
            else:
                potential = 0.75 * state[index] + current
                spikes = self._fire(potential, 0.5)
                state[index] = potential * (1 - spikes)
            current = self._weigh(index + 1, spikes)
        return current, spikes, state

    def _all_steps(self, currents):
        if self.neuron == "parallel":
            return self._fire(currents.cumsum(0), 1)
        v, threshold, trains = 0, 0.5, []
        if self.neuron == "step 0 apart":
            v, currents = currents[0], currents[1:]
            trains.append(self._fire(v, threshold))
        for current in currents:
            v = 0.75 * v * (1 - trains[-1] if trains else 1) + current
            trains.append(self._fire(v, threshold))
            if self.neuron == "adaptive":
                threshold = 0.25 + 0.5 * threshold + 0.25 * trains[-1]
        return torch.stack(trains)

    def _fire(self, potential, threshold):
        spikes = (potential > threshold).float()
        if self.counts:
            self.counts["spikes"] += int(spikes.sum())
            self.counts["neuron_updates"] += spikes.numel()
        return spikes

    def _weigh(self, index, x):
        layer = [*self.layers, self.out][index]
        if self.counts and (index or self.events):
            self.counts["ac"] += int(x.sum()) * layer.out_features
        elif self.counts:
            self.counts["mac"] += int((x != 0).sum()) * layer.out_features
        return layer(x)

    def _packed(self, outputs, spikes):
        match self.output:
            case "mean":
                return outputs.mean(0)
            case "last step":
                return outputs[-1]
            case "bt":
                return outputs.transpose(0, 1)
            case "bkt":
                return outputs.movedim(0, -1)
            case "merged":
                return outputs.flatten(0, 1)
            case "list":
                return list(outputs)
            case "with spikes":
                return outputs.sum(0), spikes
        return outputs

    def _scores(self, output, samples):
        match self.output:
            case "tb" | "list":
                return sum(output) / len(output)
            case "bt" | "bkt":
                return output.mean(1 if self.output == "bt" else 2)
            case "merged":
                return output.unflatten(0, (-1, samples)).mean(0)
            case "with spikes":
                return output[0] / len(output[1])
        return output
