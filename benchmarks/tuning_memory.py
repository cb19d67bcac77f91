"""Peak memory of tuning on 20,000 and on 200,000 samples, which as floats are 63 and 627 MB (Linux).

Each run has a process of its own, and makes its samples as it goes, so that the data takes no memory.
"""

import resource
import subprocess
import sys


def measure(samples):
    import torch
    from firmware_networks import Layers
    from torch import nn
    from torch.utils.data import Dataset

    import snn_deploy

    torch.manual_seed(0)
    model, some = Layers([nn.Linear(196, 32)], 32, 0.9).eval(), 4 * torch.rand(100, 4, 196)

    class Repeated(Dataset):
        def __len__(self):
            return samples

        def __getitem__(self, index):
            return some[index % len(some)]

    result = snn_deploy.tune(model, Repeated(), energy="0.7x", epochs=1, batch_size=512, max_loss=100)
    assert sum(result.samples.values()) == samples and result.after.firing_rate
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(int(sys.argv[1]))
    else:
        for count in (20_000, 200_000):
            peak = float(subprocess.check_output([sys.executable, __file__, str(count)]))
            print(f"{count:,} samples: {peak:.0f} MB")
