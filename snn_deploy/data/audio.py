"""A WAV file is one sample, of [steps] or [steps, channels]."""

import re
import struct
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from snn_deploy.data.arrays import MAX_SAMPLE_BYTES, reading
from snn_deploy.data.contents import Contents, one_sample
from snn_deploy.data.selection import FileSelection
from snn_deploy.data.store import Sound
from snn_deploy.messages.errors import DeployError

_SILENCE_IN_8_BITS = 128
_HEADER_BYTES = 2**16
_OPEN_ENDED = 2**31 - 2**16  # programs that write to a pipe declare at least so much
_BEHIND_THE_SOUND = re.compile(rb"\0*\Z|\0?(ID3|TAG|[A-Za-z_][\w ]{3})")  # padding, a tag or another chunk


def read_wav(path: Path, selection: FileSelection) -> Contents:
    """Integers stay as they are stored, so that `--divide-by` can take the place of their full scale."""
    from scipy.io import wavfile  # slow to import

    selection.allow("a WAV file", "length", "sample")
    _check_size(path)
    with reading(str(path), "WAV"), warnings.catch_warnings(action="ignore", category=wavfile.WavFileWarning):
        try:
            rate, sound = wavfile.read(path)
        except ValueError as error:
            if "wave file format" not in str(error):
                raise
            raise DeployError(f"{path} is compressed audio; save it as PCM or floats. {error}") from error
        except (
            UnboundLocalError,
            ZeroDivisionError,
            MemoryError,
        ) as error:  # no samples, no channels, or absurd
            raise ValueError from error
    if not sound.size:
        raise DeployError(f"{path} holds no sound")
    if sound.dtype == np.uint8:
        sound = (sound.astype(np.int16) - _SILENCE_IN_8_BITS).astype(np.int8)
    full_scale = 1 if sound.dtype.kind == "f" else 2 ** (8 * sound.dtype.itemsize - 1)
    return Contents(replace(one_sample(sound, str(path), selection), sound=Sound(rate, full_scale)))


def _check_size(path: Path) -> None:
    """SciPy gives what is left of a truncated file, and only the start of one that was not closed."""
    if (size := path.stat().st_size) > MAX_SAMPLE_BYTES:
        raise DeployError(
            f"{path} is over the limit of {MAX_SAMPLE_BYTES >> 30} GiB a sample; cut it into clips"
        )
    with path.open("rb") as file:
        start = file.read(_HEADER_BYTES)
    place = 12 if start.startswith(b"RIFF") else len(start)
    while place + 8 <= len(start):
        kind, declared = struct.unpack_from("<4sI", start, place)
        if kind == b"data":
            if size - place - 8 < declared < _OPEN_ENDED:
                raise DeployError(f"{path} is truncated: it declares {declared:,} bytes of sound")
            with path.open("rb") as file:
                file.seek(place + 8 + declared)
                if declared < _OPEN_ENDED and not _BEHIND_THE_SOUND.match(file.read(_HEADER_BYTES)):
                    raise DeployError(
                        f"{path} holds more sound than the {declared:,} bytes that it declares, as a "
                        "recorder leaves it when it is cut off; open it in an audio editor and save it again"
                    )
            return
        place += 8 + declared + declared % 2
