"""Control flow, state, and the forms that inputs and outputs take."""

import torch
from torch import nn

from ..case import Case, flags, integers

X = (2, 5)


class Stream(nn.Module):
    """A causal convolution that keeps its context, a running mean and a count of calls."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(3, 3, 3)
        self.register_buffer("context", torch.full((1, 3, 2), 0.5))
        self.register_buffer("level", torch.ones(1, 3, 1))
        self.register_buffer("calls", torch.tensor(7))

    def forward(self, x):
        window = torch.cat([self.context, x], -1)
        self.context.copy_(window[..., -2:])
        self.level.mul_(0.5).add_(x.mean(-1, True))
        self.calls += 1
        return self.conv(window) - self.level, self.calls * 2


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(4, 5))
        self.register_buffer("position", torch.zeros(1, dtype=torch.int64))

    def forward(self, x):
        self.rows.index_copy_(0, self.position, x)
        self.position.add_(1).remainder_(4)
        return self.rows.sum(0)


def counted_loop(x):
    return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y.tanh() + x), (torch.tensor(0), x.clone()))[1]


def endless_loop(x):
    return torch.while_loop(lambda y: y.abs().sum() < 100, lambda y: (y * 2,), (x,))


def written_through_view(x):
    y = x * 2
    y[:, 1:3].relu_()
    y.view(-1)[0] += 1
    return y


CASES = [
    Case("cond", lambda p, x: torch.cond(p, lambda x: x.sin(), lambda x: x * 2, (x,)), flags(), X),
    Case("cond_on_data", lambda x: torch.cond(x[0, 0] > 0, lambda x: (x + 1, -x), lambda x: (x - 1, x * 2), (x,)), X),
    Case("while_loop", counted_loop, X),
    Case("stream", Stream(), (1, 3, 4)),
    Case("cache", Cache(), (1, 5)),
    Case("written_through_view", written_through_view, X),
    Case("input_written", lambda x: x.mul_(2) + 1, X),
    Case(
        "nested",
        lambda d, p: {"sum": d["a"] + p[0], "rest": [d["b"][0] * p[1], (p[0],)]},
        {"a": X, "b": [X]},
        [X, (5,)],
    ),
    Case("unused_inputs", lambda a, x, b, y: x - y, (3,), X, flags(2), X),
    Case("input_as_output", lambda x, n: (x, n, x), X, integers(0, 9, 3)),
    Case("repeated_outputs", lambda x: (y := x.tanh(), y, y + 1, y.view(-1)), X),
    Case("constant_outputs", lambda x: (torch.arange(3), x + 1, torch.tensor([0.5, -2]), torch.tensor(True)), X),
    Case("only_constant_outputs", lambda x: torch.ones_like(x), X),
    Case("no_inputs", lambda: torch.scalar_tensor(3.0) + torch.arange(4)),
]
