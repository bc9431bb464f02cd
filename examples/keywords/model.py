"""A keyword spotter from the waveform to the scores. It is causal, and knows nothing of streaming or integers."""

import torch
from torch import nn

RATE = 16_000
WINDOW = RATE  # one second
FRAME, HOP = 320, 160
BANDS, CHANNELS = 32, 32


def mel_filters() -> torch.Tensor:
    """Triangles from 60 Hz to 7.6 kHz, evenly spaced on the mel scale."""
    bins = torch.log1p(torch.linspace(0, RATE / 2, FRAME // 2 + 1) / 700)
    edges = torch.linspace(*torch.log1p(torch.tensor([60, 7600]) / 700), BANDS + 2)
    return (1 - (bins - edges[1:-1, None]).abs() / (edges[1] - edges[0])).clamp(min=0)


class LogMel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.window = nn.Buffer(torch.hann_window(FRAME))
        self.filters = nn.Buffer(mel_filters())

    def forward(self, sound: torch.Tensor) -> torch.Tensor:
        spectrum = torch.stft(sound, FRAME, HOP, window=self.window, center=False, return_complex=True)
        return torch.log(self.filters @ spectrum.abs().square() + 1e-6)


def causal_block(dilation: int) -> nn.Sequential:
    convolution = nn.Conv1d(CHANNELS, CHANNELS, 3, dilation=dilation)
    return nn.Sequential(nn.ConstantPad1d((2 * dilation, 0), 0), convolution, nn.BatchNorm1d(CHANNELS), nn.ReLU())


class Spotter(nn.Module):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.front = nn.Sequential(LogMel(), nn.BatchNorm1d(BANDS), nn.Conv1d(BANDS, CHANNELS, 1))
        self.blocks = nn.ModuleList(causal_block(dilation) for dilation in (1, 2, 4, 8, 16, 16))
        self.classifier = nn.Linear(CHANNELS, words)

    def forward(self, sound: torch.Tensor) -> torch.Tensor:
        features = self.front(sound)
        for block in self.blocks:
            features = features + block(features)
        return self.classifier(features[:, :, -1])
