"""Sound files as samples. They are written with the standard library, which is not what reads them."""

import wave

import numpy as np
import pytest
import soundfile
import torch

from armc.errors import InputError
from armc.frontend.data import sample_rate_of, samples_from

from .model_files import damaged

PCM = np.random.default_rng(0).integers(-32768, 32768, (250, 2)).astype(np.int16)


def write(path, pcm, rate=8000):
    with wave.open(str(path), "wb") as file:
        file.setparams((1 if pcm.ndim == 1 else pcm.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes(pcm.astype("<i2").tobytes())
    return path


def read(path, shape, dtype=torch.float32, **options):
    return np.stack([x for (x,) in samples_from(path, [(shape, dtype)], ["x"], **options)])


@pytest.mark.parametrize("shape", [(100,), (1, 100), (1, 1, 100), (1, 100, 1), (3, 100)])
def test_a_file_is_cut_into_windows_and_ends_in_silence(shape, tmp_path):
    windows = read(write(tmp_path / "a.wav", PCM[:, 0]), shape)
    assert windows.shape[1:] == shape
    assert np.array_equal(windows.flatten() * 32768, np.pad(PCM[:, 0], (0, 50)))


def test_each_file_of_a_folder_starts_a_window(tmp_path):
    write(tmp_path / "2.WAV", PCM[:30, 0])
    write(tmp_path / "3.wav", PCM[:0, 0])
    soundfile.write(tmp_path / "10.flac", PCM[:100, 1], 8000)
    assert np.array_equal(read(tmp_path, (100,), torch.int16), [np.pad(PCM[:30, 0], (0, 70)), PCM[:100, 1]])
    assert sample_rate_of(samples_from(tmp_path, [((100,), torch.int16)], ["x"])[1:]) == 8000


def test_channels_are_kept_or_mixed_as_the_input_asks(tmp_path):
    path = write(tmp_path / "a.wav", PCM)
    assert np.array_equal(read(path, (1, 2, 250), torch.int16)[0, 0], PCM.T)
    assert np.array_equal(read(path, (1, 250, 2), torch.int16)[0, 0], PCM)
    assert np.array_equal(read(path, (1, 250), torch.int16)[0, 0], PCM.mean(1).round())
    with pytest.raises(InputError, match=r"2-channel sound.*\[1, 1, 49, 10\].*front end"):
        read(path, (1, 1, 49, 10))


def test_other_rates_are_refused_or_resampled(tmp_path):
    def tone(rate):
        return (20000 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)).round()

    write(tmp_path / "a.wav", tone(16000), 16000)
    write(tmp_path / "b.wav", tone(44100) + 5000 * np.sin(2 * np.pi * np.arange(44100) / 4), 44100)
    with pytest.raises(InputError, match=r"16000.*44100.*--sample-rate"):
        read(tmp_path, (1, 1000))
    same, resampled = read(tmp_path, (1, 1000), sample_rate=16000).reshape(2, -1) * 32768
    assert np.array_equal(same, tone(16000)) and np.array_equal(resampled, resampled.round())
    assert np.abs(resampled - same)[200:-200].max() <= 3  # across the windows' edges, and without the 11 kHz tone
    with pytest.raises(InputError, match="not a rate"):
        read(tmp_path, (1, 1000), sample_rate=0)


@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
def test_a_damaged_file_is_refused_or_well_formed(name, tmp_path):
    random, path, refused = np.random.default_rng(0), tmp_path / name, 0
    soundfile.write(path, PCM[:20], 8000)
    content = path.read_bytes()
    for _ in range(100):
        path.write_bytes(damaged(content, random))
        try:
            assert np.isfinite(read(path, (1, 10))).all()
        except InputError as error:
            assert name in str(error)
            refused += 1
    assert refused > 30
