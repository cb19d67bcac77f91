"""The constant tables of an integer program. The function of each name gives the entry at an index."""

import numpy as np

ONE = 2**28  # what an entry is multiplied by
SEGMENTS = 64  # of exp_table and log_table, from 0 to 1
TANH_SEGMENTS, TANH_END = 256, 8

_FRACTIONS = np.linspace(0, 1, SEGMENTS + 1)

TABLES = {
    name: np.rint(ONE * values).astype(np.int32)
    for name, values in {
        "exp_table": 2**_FRACTIONS,
        "log_table": np.log2(1 + _FRACTIONS),
        "tanh_table": np.tanh(np.linspace(0, TANH_END, TANH_SEGMENTS + 1)),
    }.items()
}
