"""The models behind the files in this folder, which armc 0.1.0 (commit 9e36a29) wrote."""

import numpy as np
import torch
from torch import nn

SHAPE = (1, 4, 9, 8)


def normal(seed, *shape):
    return torch.from_numpy(np.random.RandomState(seed).randn(*shape).astype(np.float32))


def samples():
    return normal(0, 32, *SHAPE)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.body = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        for seed, parameter in enumerate(self.parameters(), 1):
            parameter.data = 0.2 * normal(seed, *parameter.shape)

    def forward(self, x):
        x = self.stem(x).relu()
        return x + self.body(x)


class Remembers(Residual):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(SHAPE))

    def forward(self, x):
        self.total.copy_(0.5 * self.total + self.stem(x))
        return self.body(self.total)


class Ranks(Residual):
    def forward(self, x):
        return self.body(self.stem(x).flatten(1).topk(x.numel()).values.reshape(SHAPE))
