"""Train a recurrent network on touch recordings of Braille letters, export it as C in integers, and stream
one recording through it on an emulated Cortex-M4.

    python examples/braille_on_cortex_m4.py braille.npz runs/braille

The file has `x`, [recordings, steps, 12] pressure levels from 0 to 15, and `y`, 27 classes. The recordings
are from Müller-Cleve et al., 2022 (CC BY 4.0). The last step needs make, arm-none-eabi-gcc and
qemu-system-arm.
"""

import argparse
import subprocess
from pathlib import Path
from string import Template

import numpy as np
import torch
from torch import nn

import snn_deploy

SENSORS, HIDDEN, LETTERS = 12, 128, 27

FIRMWARE = Template(r"""
#include "snn.h"

void board_print(const char *text);

static const snn_input recording[SNN_STEPS][SNN_STEP_INPUT_SIZE] = {$recording};

int main(void)
{
    static snn_state state;
    static snn_output scores[SNN_OUTPUT_SIZE];
    char guess[] = "  ";
    snn_reset(&state);
    board_print("best class so far:");
    for (int step = 0; step < SNN_STEPS; step++) {
        int best = 0;
        if (snn_step(&state, recording[step], 0) != 0) board_print(" (saturated)");
        snn_readout(&state, scores);
        for (int i = 0; i < SNN_OUTPUT_SIZE; i++) {
            if (scores[i] > scores[best]) best = i;
        }
        if ((SNN_STEPS - 1 - step) % 5 == 0) {
            guess[0] = (char)('0' + best / 10);
            guess[1] = (char)('0' + best % 10);
            board_print(" ");
            board_print(guess);
        }
    }
    board_print("\n");
    return 0;
}
""")


def fire(excess):
    smooth = excess / (1 + 5 * excess.abs())  # only its slope is used
    return (excess > 0).float() + (smooth - smooth.detach())


class Reader(nn.Module):
    """Current-based LIF neurons that also read their own last spikes."""

    def __init__(self):
        super().__init__()
        self.touch = nn.Linear(SENSORS, HIDDEN)
        self.feedback = nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.readout = nn.Linear(HIDDEN, LETTERS)

    def forward(self, x):
        current = potential = spikes = x.new_zeros(len(x), HIDDEN)
        scores = []
        for frame in x.unbind(1):
            current = 0.5 * current + self.touch(frame) + self.feedback(spikes)
            potential = 0.9 * potential * (1 - spikes.detach()) + 0.25 * current
            spikes = fire(potential - 1)
            scores.append(self.readout(spikes))
        return torch.stack(scores).mean(0)


def trained(x, y, epochs):
    model = Reader()
    optimiser = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs)
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).split(64):
            optimiser.zero_grad()
            nn.functional.cross_entropy(4 * model(x[batch]), y[batch]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimiser.step()
        schedule.step()
    return model.eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--epochs", type=int, default=60)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)

    data = np.load(arguments.data)
    order = torch.randperm(len(data["y"]))
    x, y = torch.tensor(data["x"]).float()[order], torch.tensor(data["y"])[order]
    split = len(x) * 4 // 5
    train, test = (x[:split], y[:split]), (x[split:], y[split:])
    graph = snn_deploy.capture(trained(*train, arguments.epochs), test, temporal=True)

    result = snn_deploy.simulate(graph, test, "c", precision="fixed", calibration=train)
    print(f"test accuracy: {result.reference_accuracy:.1%} in float, {result.accuracy:.1%} as C in integers")
    folder = arguments.output / "network"
    export = snn_deploy.export(graph, test, "c", folder, precision="fixed", calibration=train)
    print(*export.notes, sep="\n")

    frames = np.rint(test[0][0].numpy() * export.details["input_scale"]).astype(int)
    rows = ",\n".join("{" + ", ".join(map(str, frame)) + "}" for frame in frames)
    (arguments.output / "stream.c").write_text(FIRMWARE.substitute(recording=rows))
    print(
        f"streaming a recording of class {test[1][0]}, which the host takes for {result.predictions[0]}:",
        flush=True,
    )
    subprocess.run(["make", "--silent", "cortex-m4", "MAIN=../stream.c"], cwd=folder, check=True)


if __name__ == "__main__":
    main()
