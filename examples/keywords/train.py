"""Train the spotter on RECORDINGS/WORD/*.wav, and export it."""

import argparse
from pathlib import Path

import soundfile
import soxr
import torch
import torch.nn.functional as F
from model import RATE, WINDOW, Spotter

BATCH = 32
SHIFT = RATE // 10  # a word may come this much earlier or later


def read(path: Path) -> torch.Tensor:
    """Its first second, in mono."""
    sound, rate = soundfile.read(path, dtype="float32", always_2d=True)
    clip = torch.from_numpy(soxr.resample(sound.mean(1), rate, RATE))
    return F.pad(clip, (0, WINDOW - len(clip)))


def varied(clips: torch.Tensor) -> torch.Tensor:
    shifted = clips.roll(int(torch.randint(-SHIFT, SHIFT, ())), 1)
    return shifted * 10 ** -torch.rand(len(clips), 1) + 1e-4 * torch.randn_like(clips)


def train(clips: torch.Tensor, labels: torch.Tensor, words: int, steps: int) -> Spotter:
    spotter = Spotter(words)
    optimizer = torch.optim.AdamW(spotter.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for _ in range(steps):
        batch = torch.randint(len(clips), (BATCH,))
        optimizer.zero_grad()
        F.cross_entropy(spotter(varied(clips[batch])), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return spotter.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path("spotter.pt2"))
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    files = sorted(options.recordings.glob("*/*.wav"))
    words = sorted({file.parent.name for file in files})
    if len(words) < 2:
        parser.error(f"{options.recordings} needs a folder of .wav files for each of two or more words")

    torch.manual_seed(0)
    clips = torch.stack([read(file) for file in files])
    labels = torch.tensor([words.index(file.parent.name) for file in files])
    spotter = train(clips, labels, len(words), options.steps)
    torch.export.save(torch.export.export(spotter, (clips[:1].clone(),)), options.output)
    print(f"Wrote {options.output}. Its scores are for: {', '.join(words)}")


if __name__ == "__main__":
    main()
