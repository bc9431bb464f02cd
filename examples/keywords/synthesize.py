"""Write made-up recordings for a demonstration: three words of vowels, in many voices, and background noise."""

import argparse
from pathlib import Path

import numpy as np
import soundfile
from model import RATE, WINDOW

FORMANTS = {"a": (750, 1200), "i": (300, 2300), "o": (480, 850), "u": (320, 750)}  # Hz
WORDS = {"aia": "aia", "background": "", "oi": "oi", "uau": "uau"}


def spoken(vowels: str, random: np.random.Generator) -> np.ndarray:
    """The harmonics of a falling pitch, shaped by two formants that glide from vowel to vowel."""
    progress = np.linspace(0, 1, int(RATE * random.uniform(0.35, 0.55)))
    pitch = random.uniform(90, 240) * (1.1 - 0.2 * progress)
    formants = np.array([FORMANTS[vowel] for vowel in vowels]) * random.uniform(0.9, 1.15)
    harmonics = np.arange(1, 25)[:, None]
    tracks = (np.interp(progress, np.linspace(0.15, 0.85, len(vowels)), track) for track in formants.T)
    levels = sum(1 / (1 + ((harmonics * pitch - track) / 90) ** 2) for track in tracks)
    sound = (levels * np.sin(2 * np.pi * harmonics * pitch.cumsum() / RATE)).sum(0) * np.sin(np.pi * progress) ** 0.5
    return sound / np.abs(sound).max()


def recording(vowels: str, random: np.random.Generator) -> np.ndarray:
    sound = random.normal(0, 10 ** random.uniform(-4, -2.5), WINDOW)
    if vowels:
        word = spoken(vowels, random) * 10 ** random.uniform(-1.5, -0.1)
        start = random.integers(WINDOW // 5, WINDOW - len(word) - WINDOW // 10)
        sound[start : start + len(word)] += word
    return sound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=40, help="recordings of each word")
    options = parser.parse_args()
    random = np.random.default_rng(0)
    for word, vowels in WORDS.items():
        (options.folder / "words" / word).mkdir(parents=True, exist_ok=True)
        for number in range(options.count):
            soundfile.write(options.folder / "words" / word / f"{number}.wav", recording(vowels, random), RATE)
    in_a_row = np.concatenate([recording(vowels, random) for vowels in WORDS.values()])
    soundfile.write(options.folder / "sentence.wav", in_a_row, RATE)


if __name__ == "__main__":
    main()
