"""Sample data in the forms people have, as a lazy sequence of calls to the model."""

import bisect
import functools
import itertools
import math
import mimetypes
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from armc.errors import InputError
from armc.frontend.arrays import ARRAY_SUFFIXES, LABEL_NAMES, named_arrays, read_arrays
from armc.frontend.files import blame_input, natural_order, require_file
from armc.frontend.images import IMAGE_SUFFIXES, ImageOptions, channel_axis, normalize, read_image
from armc.frontend.sounds import SOUND_SUFFIXES, Recording, Windows, common_rate, to_pcm

Sample = tuple[torch.Tensor, ...]
Like = Sequence[tuple[tuple[int, ...], torch.dtype]]
_MEDIA_TYPES = mimetypes.MimeTypes()  # Python's own table, which is the same on every machine
_KINDS = {
    **dict.fromkeys(ARRAY_SUFFIXES, "array files"),
    **dict.fromkeys(IMAGE_SUFFIXES, "pictures"),
    **dict.fromkeys(SOUND_SUFFIXES, "sound files"),
}
_NO_OPTIONS = ImageOptions()
_ARRAYS = (torch.Tensor, np.ndarray)


def samples_from(
    data: Any, like: Like, names: Sequence[str], image: ImageOptions = _NO_OPTIONS, sample_rate: int | None = None
) -> Sequence[Sample]:
    """From a file, a folder, stacked arrays, a list, a DataLoader or a generator; each exactly as `like` says."""
    inputs = [_Input(name, tuple(shape), dtype, image) for name, (shape, dtype) in zip(names, like, strict=True)]
    if not inputs:
        return [()]
    if isinstance(data, str | os.PathLike):
        source, samples = str(data), _from_path(Path(data), inputs, sample_rate)
    else:
        source, samples = "The data", _from_object(data, inputs, "The data")
    if not samples:
        raise InputError(f"{source} holds no samples.")
    samples[0]  # a wrong dtype or a missing option shows now, and not halfway through a compile
    return samples


def sample_rate_of(samples: Sequence[Sample] | None) -> int | None:
    """In Hz, if the samples come from sound files."""
    return samples.rate if isinstance(samples, LazySamples) else None


def notes_on(samples: Sequence[Sample] | None) -> list[str]:
    """What the user should know about how they were read."""
    return samples.notes if isinstance(samples, LazySamples) else []


class LazySamples(Sequence[Sample]):
    def __init__(self, count: int, read: Callable[[int], Sample], rate: int | None = None) -> None:
        self._indices = range(count)
        self._read = read
        self.rate = rate
        self.notes: list[str] = []

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[Sample]:
        return map(self._read, self._indices)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._indices[index]
        return (
            LazySamples(len(chosen), lambda i: self._read(chosen[i]), self.rate)
            if isinstance(chosen, range)
            else self._read(chosen)
        )


@dataclass(frozen=True)
class _Input:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    image: ImageOptions

    def stack(self, array: np.ndarray, source: str) -> np.ndarray:
        """A view of `array` with one call's input at each index of its first axis."""
        if (calls := self._as_calls(array)) is not None:
            return calls
        axis = channel_axis(self.shape) or (-3 if len(self.shape) == 4 else None)
        if axis and array.ndim >= 3:
            moved = np.moveaxis(array, -1 if axis == -3 else -3, axis)
            if moved.shape[-3:] == self.shape[-3:] and (calls := self._as_calls(moved)) is not None:
                return calls
        raise InputError(
            f"{source} has shape {list(array.shape)}, but input {self.name} takes {list(self.shape)}. "
            f"Stack the samples as [{', '.join(['N', *map(str, self.shape)])}]."
        )

    def _as_calls(self, array: np.ndarray) -> np.ndarray | None:
        core = tuple(itertools.dropwhile(lambda size: size == 1, self.shape))
        outer = array.shape[: max(array.ndim - len(core), 0)]
        stacked = array.shape[len(outer) :] == core and math.prod(outer[1:]) == 1
        batches = array.ndim > 1 and array.shape[1:] == self.shape[1:] and len(array) % self.shape[0] == 0
        return array.reshape(-1, *self.shape) if stacked or batches else None

    def tensor(self, values: np.ndarray, source: str) -> torch.Tensor:
        wanted = torch.empty(0, dtype=self.dtype).numpy().dtype
        if wanted.kind == "f" and values.dtype == np.uint8 and (axis := channel_axis(self.shape)):
            values = normalize(values, axis, self.image, source)
        if values.dtype.kind not in ("fb" if wanted.kind == "f" else "fbiu"):
            raise InputError(
                f"{source} holds {values.dtype.name}, but input {self.name} takes {wanted}. "
                "Convert and scale the data as in training."
            )
        with np.errstate(all="ignore"):
            converted = np.array(values, wanted, order="C")
        if not (converted < np.inf).all():  # -inf is how an additive attention mask says no
            raise InputError(f"{source} holds NaN or infinity for input {self.name}. Remove or repair that sample.")
        if wanted.kind != "f" and not np.array_equal(converted, values):
            raise InputError(f"{source} holds values that do not fit input {self.name}, which takes {wanted}.")
        return torch.from_numpy(converted)


def _from_path(path: Path, inputs: list[_Input], sample_rate: int | None) -> Sequence[Sample]:
    if not path.is_dir():
        require_file(path)
        return _from_files(path, [path], inputs, sample_rate)
    found = (file for file in path.rglob("*") if not any(p.startswith(".") for p in file.relative_to(path).parts))
    files = sorted(
        (file for file in found if file.is_file() and file.stem.lower() not in LABEL_NAMES), key=natural_order
    )
    samples = _from_files(path, [file for file in files if file.suffix.lower() in _KINDS], inputs, sample_rate)
    media = (file for file in files if (_MEDIA_TYPES.guess_file_type(file)[0] or "").startswith(("image/", "audio/")))
    skipped = Counter(file.suffix.lower() for file in media if file.suffix.lower() not in _KINDS)
    for suffix, count in skipped.items():
        samples.notes.append(f"Skipped {count} {suffix} files in {path}; convert them to .png or .wav to use them.")
    return samples


def _from_files(path: Path, files: list[Path], inputs: list[_Input], sample_rate: int | None) -> LazySamples:
    kinds = sorted({_KINDS.get(file.suffix.lower(), "array files") for file in files}, reverse=True)
    if not files:
        raise InputError(f"{path} holds no samples. Put .npz, .npy, .pt, .wav or .flac files or pictures in it.")
    if len(kinds) > 1:
        raise InputError(f"{path} holds both {kinds[0]} and {kinds[1]}. Keep one kind in the folder.")
    if kinds != ["array files"] and len(inputs) > 1:
        raise InputError(
            f"{kinds[0].capitalize()} fill one input, but the model has {len(inputs)}. Give an .npz, one array each."
        )
    if kinds == ["pictures"]:
        return _from_pictures(files, inputs[0])
    if kinds == ["sound files"]:
        return _from_sounds(files, inputs[0], sample_rate)
    return _chain(len(files), lambda index: _from_object(read_arrays(files[index]), inputs, str(files[index])))


def _from_sounds(files: list[Path], only: _Input, sample_rate: int | None) -> LazySamples:
    if only.dtype not in (torch.float32, torch.int16):
        raise InputError(f"Sound fills a float32 or int16 input, but {only.name} is {only.dtype}. Give an .npz.")
    recordings = [Recording.open(file) for file in files]
    rate = common_rate(recordings, sample_rate)

    def open_part(number: int) -> Sequence[Sample]:
        windows = Windows(recordings[number], only.shape, rate)
        stored: Any = to_pcm if only.dtype is torch.int16 else np.asarray
        return LazySamples(len(windows), lambda index: (only.tensor(stored(windows[index]), str(files[number])),))

    samples = _chain(len(files), open_part)
    return LazySamples(len(samples), samples.__getitem__, rate)


def _from_pictures(files: list[Path], only: _Input) -> LazySamples:
    batch = only.shape[0] if len(only.shape) == 4 else 1
    if len(files) % batch:
        raise InputError(f"The model takes {batch} pictures at a time, but there are {len(files)}. Give a multiple.")

    def read(index: int) -> Sample:
        group = files[index * batch : (index + 1) * batch]
        pixels = np.stack([read_image(file, only.shape, only.image) for file in group])
        return (only.tensor(pixels.reshape(only.shape), str(group[0])),)

    return LazySamples(len(files) // batch, read)


def _from_object(data: Any, inputs: list[_Input], source: str) -> Sequence[Sample]:
    is_list = isinstance(data, list | tuple)
    one_array_per_input = is_list and len(inputs) > 1 and all(isinstance(item, _ARRAYS) for item in data)
    is_series = isinstance(data, Iterable | torch.utils.data.Dataset) and not isinstance(data, (*_ARRAYS, Mapping))
    if one_array_per_input or not is_series:
        return _from_stacks(data, inputs, source)
    if is_list:
        return _chain(len(data), lambda index: _from_stacks(data[index], inputs, f"{source}[{index}]"))
    parts = (_from_stacks(item, inputs, f"{source}[{index}]") for index, item in enumerate(data))
    return spool(itertools.chain.from_iterable(parts), [(each.shape, each.dtype) for each in inputs])


def _from_stacks(data: Any, inputs: list[_Input], source: str) -> Sequence[Sample]:
    with blame_input(f"{source} is not made of plain arrays"):
        arrays = _assign(named_arrays(data), [each.name for each in inputs], source)
    stacks = [(each, each.stack(array, source)) for each, array in zip(inputs, arrays, strict=True)]
    counts = [len(stack) for _, stack in stacks]
    if len(set(counts)) > 1:
        raise InputError(f"{source} holds {counts} samples for the inputs. Give each input the same number.")
    return LazySamples(
        counts[0], lambda i: tuple(each.tensor(stack[i], f"{source} (sample {i})") for each, stack in stacks)
    )


def _assign(found: list[tuple[str, np.ndarray]], names: list[str], source: str) -> list[np.ndarray]:
    """One array for each input: by name where the names say so, otherwise in order."""
    keys = [key.lower() for key, _ in found]
    named = {}
    for position, name in enumerate(name.lower() for name in names):
        if matches := [key for key in keys if key and f"_{name}".endswith(f"_{key}")]:
            named[position] = keys.index(max(matches, key=len))
    if len(set(named.values())) == len(names):
        return [found[index][1] for index in named.values()]
    # Data sets give labels after the inputs, or under a name of their own.
    rest = keys[len(names) :]
    only_labels_remain = all(key in LABEL_NAMES for key in rest) or rest == [""]
    if len(keys) >= len(names) and only_labels_remain and all(position == i for position, i in named.items()):
        return [array for _, array in found[: len(names)]]
    listing = f" ({', '.join(keys[:8])})" if any(keys) else ""
    raise InputError(
        f"{source} holds {len(keys)} arrays{listing}, but the model takes {', '.join(names)}. "
        "Give one array per input, under those names or in that order."
    )


def _chain(count: int, open_part: Callable[[int], Sequence[Sample]]) -> LazySamples:
    """Parts end to end, with one open at a time."""
    part = functools.lru_cache(maxsize=1)(open_part)
    starts = [0, *itertools.accumulate(len(part(index)) for index in range(count))]

    def read(index: int) -> Sample:
        number = bisect.bisect_right(starts, index) - 1
        return part(number)[index - starts[number]]

    return LazySamples(starts[-1], read)


def spool(samples: Iterable[Sequence[torch.Tensor]], like: Like) -> Sequence[Sample]:
    """Keep a stream on disk: it may run only once or shuffle, and the compiler reads it several times."""
    with tempfile.TemporaryFile() as file:
        for sample in samples:
            file.writelines(tensor.numpy().tobytes() for tensor in sample)
        if not file.tell():
            return []
        file.flush()
        fields = [("", torch.empty(0, dtype=dtype).numpy().dtype, shape) for shape, dtype in like]
        rows = np.memmap(file, np.dtype(fields), "r")
    return LazySamples(len(rows), lambda index: tuple(torch.from_numpy(np.array(field)) for field in rows[index]))
