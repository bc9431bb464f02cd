"""Sound files, cut into the windows that a model takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import soxr

from armc.errors import InputError
from armc.frontend.files import blame_input

SOUND_SUFFIXES = {".wav", ".flac"}
PCM_SCALE = 32768
RATES = range(100, 768_001)  # Hz
_MARGIN = 1024  # samples on each side of a window, which is more than the resampling filter reaches
_REMEDY = "Save it again as a .wav or .flac file."


@dataclass(frozen=True)
class Recording:
    path: Path
    rate: int
    frames: int
    channels: int
    is_pcm: bool  # of 16 bits or fewer

    @classmethod
    def open(cls, path: Path) -> Recording:
        with blame_input(f"Cannot read {path}", _REMEDY), path.open("rb") as file:
            info = soundfile.info(file)
        if info.samplerate not in RATES:
            raise InputError(f"{path} states a sample rate of {info.samplerate} Hz. {_REMEDY}")
        is_pcm = info.subtype in ("PCM_16", "PCM_S8", "PCM_U8", "ULAW", "ALAW")
        return cls(path, info.samplerate, info.frames, info.channels, is_pcm)

    def read(self, start: int, length: int, rate: int) -> np.ndarray:
        """[length, channels] at `rate`, with silence after the end."""
        # Both rates have a sample at the start of each block, so a part resamples as it would within the whole.
        block, own_block = (each // math.gcd(rate, self.rate) for each in (rate, self.rate))
        margin = 0 if rate == self.rate else _MARGIN
        first, last = max(start - margin, 0) // block, math.ceil((start + length + margin) / block)
        with blame_input(f"Cannot read {self.path}", _REMEDY), self.path.open("rb") as file:
            sound, _ = soundfile.read(file, start=first * own_block, stop=last * own_block, always_2d=True)
        if rate != self.rate:
            sound = soxr.resample(sound, self.rate, rate)
        window = sound[start - first * block :][:length]
        return np.pad(window, ((0, length - len(window)), (0, 0)))


def common_rate(recordings: Sequence[Recording], wanted: int | None) -> int:
    if wanted is not None and wanted not in RATES:
        raise InputError(f"--sample-rate {wanted} is not a rate in Hz. Give one such as 16000.")
    first = recordings[0]
    if wanted is None and (other := next((each for each in recordings if each.rate != first.rate), None)):
        raise InputError(
            f"{first.path} has {first.rate} samples a second and {other.path} has {other.rate}. "
            "Add --sample-rate with the model's rate, to resample them."
        )
    return wanted or first.rate


@dataclass(frozen=True)
class Windows:
    """Consecutive windows of a recording. Time is the input's longest axis; one other may hold channels or a batch."""

    recording: Recording
    shape: tuple[int, ...]
    rate: int

    def __post_init__(self) -> None:
        long_axes = [axis for axis, length in enumerate(self.shape) if length > 1]
        if len(long_axes) > 2 or not (self._rows in (1, self.recording.channels) or self._is_batch):
            raise InputError(
                f"{self.recording.path} holds {self.recording.channels}-channel sound, which does not fit an input of "
                f"shape {list(self.shape)}. Make the model's front end a part of it, or give its features as an .npz."
            )

    @property
    def _length(self) -> int:
        return max(self.shape, default=1)

    @property
    def _rows(self) -> int:
        return math.prod(self.shape) // self._length

    @property
    def _is_batch(self) -> bool:
        return self._rows > 1 and self.shape[0] == self._rows != self.recording.channels

    @property
    def _span(self) -> int:
        return self._length * self._rows if self._is_batch else self._length

    def __len__(self) -> int:
        return math.ceil(round(self.recording.frames * self.rate / self.recording.rate) / self._span)

    def __getitem__(self, index: int) -> np.ndarray:
        """Full scale is 1."""
        sound = self.recording.read(index * self._span, self._span, self.rate)
        if self._rows == 1 or self._is_batch:
            sound = sound.mean(1)
        elif self.shape.index(self._rows) < self.shape.index(self._length):
            sound = sound.T
        return (to_pcm(sound) / PCM_SCALE if self.recording.is_pcm else sound).reshape(self.shape)


def to_pcm(sound: np.ndarray) -> np.ndarray:
    return (sound * PCM_SCALE).round().clip(-PCM_SCALE, PCM_SCALE - 1)
