"""A small CNN that reads 8x8 handwritten digits, with the weights that train.py saved."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

WEIGHTS = Path(__file__).with_name("weights.safetensors")


def block(inputs: int, outputs: int, stride: int, activation: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), activation)


class DigitNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = block(1, 16, 1, nn.LeakyReLU(0.1))
        self.down = block(16, 24, 2, nn.SiLU())
        self.residual = block(24, 24, 1, nn.SiLU())
        self.classifier = nn.Linear(24, 10)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        features = self.down(self.stem(image))
        features = features + self.residual(features)
        return self.classifier(features.mean((2, 3)))


def model() -> DigitNet:
    network = DigitNet()
    network.load_state_dict(load_file(WEIGHTS))
    return network.eval()


example_inputs = (torch.zeros(1, 1, 8, 8),)
