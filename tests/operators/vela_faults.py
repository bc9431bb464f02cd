"""A minimal TOSA graph for each fault of docs/vela-faults.md.

`PYTHONPATH=tests python -m operators.vela_faults FOLDER` writes each as a .tosa, with inputs and the right outputs.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from armc.tosa.builder import Builder
from armc.tosa.convolution import Convolution
from armc.tosa.flatbuffer import serialize
from armc.tosa.ir import BOOL, INT32, Encoding, Graph, ancestors
from armc.tosa.noise import real_and_noise

from .streams import Setting, Subject

INT8, INT16 = Encoding(torch.int8, 1.0), Encoding(torch.int16, 1.0)
IMAGE = (1, 8, 8, 16)
g = Builder()


class Fault(NamedTuple):
    build: Callable
    npu: str
    scheduler: dict

    def __repr__(self):
        return f"{self.build.__name__}-{self.npu}"

    @property
    def setting(self):
        return Setting(f"ethos-{self.npu}", None, self.scheduler, 0)

    def subject(self):
        torch.manual_seed(0)
        built = self.build()
        outputs = built if isinstance(built, list) else [built]
        graph = Graph([x for x in ancestors(outputs) if x.op == "INPUT"], outputs)
        small = [torch.randint(2, x.shape).to(x.dtype) for x in graph.inputs]
        return Subject(graph, list(real_and_noise(graph, [small], 2)))


FAULTS = []


def fault(*npus, **scheduler):
    def register(build):
        FAULTS.extend(Fault(build, npu, scheduler) for npu in npus)
        return build

    return register


def narrow(op, a, b, factors=(1, 1), gain=1):
    """An elementwise operator between the RESCALEs that make it one operation."""
    return g.rescale(g.elementwise(op, g.widen(a, factors[0]), g.widen(b, factors[1])), gain, a.encoding)


def layer(x, outputs=16, kernel=(1, 1), **geometry):
    weight = torch.randint(-9, 10, (outputs, *kernel, 1 if geometry.get("depthwise") else x.shape[3]))
    return Convolution.exact(weight, x, x.encoding, 0.15 / weight[0].numel() ** 0.5, **geometry)


def convolved(x, *arguments, **geometry):
    return layer(x, *arguments, **geometry).build(g, x)


def table(x, period=40):
    count, peak = (256, 127) if x.dtype is torch.int8 else (513, 30000)
    return g.table(x, (peak * (torch.arange(count) / period).sin()).to(x.dtype), x.encoding)


def after_a_piece(x, axis=3):
    return g.concat([g.input(x.shape, x.encoding), x], axis)


# Arithmetic


@fault("u55", "u65")
def unequal_factors():
    return narrow("ADD", g.input(IMAGE, INT8), g.input(IMAGE, INT8), (3, 2), 0.2)


@fault("u55", "u65")
def shift_that_rounds():
    return g.elementwise("ARITHMETIC_RIGHT_SHIFT", g.input(IMAGE, INT32), 3)


@fault("u55", "u85")
def reused_bias():
    first, second = g.input(IMAGE, INT8), g.input(IMAGE, INT8)
    shared = layer(first)
    return [shared.build(g, first), replace(shared, bias=shared.bias + 100).build(g, second)]


@fault("u55", "u85")
def lost_saturation():
    total = narrow("ADD", g.input(IMAGE, INT8), g.input(IMAGE, INT8))
    return g.rescale(total, 0.5, INT8)


@fault("u85")
def clipped_widening():
    return g.rescale(g.cast(g.input(IMAGE, BOOL), torch.int8), 1000, INT16)


@fault("u55", "u85")
def lost_zero_point():
    return convolved(g.pad(g.input(IMAGE, replace(INT8, zero_point=-5)), 2, 1, 1, stored=0), 16, (1, 3))


# Slices and concatenations


@fault("u55", "u85")
def slice_then_maximum():
    return g.reduce("REDUCE_MAX", g.narrow(g.input(IMAGE, INT8), 3, 9, 7), 3)


@fault("u55", "u85")
def slice_then_sum():
    return g.reduce("REDUCE_SUM", g.narrow(g.input(IMAGE, INT32), 3, 9, 7), 3)


@fault("u85")
def slice_then_argmax():
    return g.argmax(g.reshape(g.narrow(g.input((1, 1, 8, 16), INT8), 3, 0, 8), (8, 8)), 0)


@fault("u55")
def slice_then_product():
    return g.matmul(g.narrow(g.input((1, 8, 16), INT8), 2, 4, 12), g.input((1, 12, 8), INT8))


@fault("u55")
def slice_then_cancelled_transpose():
    part = g.narrow(g.input(IMAGE, INT8), 1, 6, 2)
    first, second = (g.reshape(x, (2, 8, 16)) for x in (narrow("ADD", part, g.full_like(part, 1)), part))
    return g.matmul(first, g.transpose(second, (0, 2, 1)))


@fault("u55")
def slice_then_rescale():
    return g.rescale(g.narrow(g.input(IMAGE, INT32), 3, 9, 7), 3e-8, INT8)


@fault("u55", "u85")
def maximum_then_concat():
    return after_a_piece(g.reduce("REDUCE_MAX", g.input(IMAGE, INT8), 3))


@fault("u55")
def rescale_then_concat():
    return after_a_piece(g.rescale(g.input(IMAGE, INT32), 3e-8, INT8))


@fault("u55")
def concat_then_rescale():
    return g.rescale(after_a_piece(g.input(IMAGE, INT32)), 3e-8, INT8)


@fault("u55", "u85")
def multiplier_then_concat():
    return after_a_piece(convolved(g.input(IMAGE, INT8), 32, (3, 3), depthwise=True))


@fault("u55")
def transpose_then_concat():
    return after_a_piece(g.clamp(g.transpose(g.input(IMAGE, INT8), (0, 1, 3, 2)), -50, 50))


@fault("u85")
def chained_negation_then_concat():
    return after_a_piece(g.elementwise("LOGICAL_NOT", g.input(IMAGE, BOOL)))


# Shapes


@fault("u55")
def outer_product():
    x = table(g.input((1, 1, 1, 16), INT8))
    return narrow("ADD", x, g.reshape(x, (1, 1, 16, 1)), gain=0.5)


@fault("u85")
def select_of_a_reshaped_tensor():
    x = table(g.input((2, 3, 4, 4), INT8))
    chosen = g.elementwise("SELECT", g.input((2, 1, 4, 4), BOOL), x, 0)
    return [table(g.reshape(x, (1, 2, 3, 16)), 9), chosen]


@fault("u55")
def scalar_first_at_rank_5():
    return g.elementwise("SUB", 1, g.input((2, 3, 4, 4, 16), INT32))


@fault("u55", "u85")
def dropped_output():
    x = g.input(IMAGE, INT8)
    view = g.relabel(x, Encoding(torch.int8))
    return [view, g.transpose(view, (0, 1, 3, 2))]


# Tables


@fault("u55-32", "u55-64")
def table_after_transpose():
    return table(g.transpose(g.input(IMAGE, INT8), (0, 1, 3, 2)))


@fault("u55-32", "u55-64")
def table_across_transpose():
    moved = g.transpose(table(g.input(IMAGE, INT8)), (0, 1, 3, 2))
    return table(narrow("ADD", moved, g.input(moved.shape, INT8), gain=0.5))


@fault("u85")
def two_tables_in_a_chain():
    return table(narrow("ADD", table(g.input(IMAGE, INT16)), g.input(IMAGE, INT16), gain=0.5), 9)


# Limits


@fault("u55", "u85")
def long_padding():
    return convolved(g.input((1, 1, 300, 1), INT8), 8, (1, 257), pad=(0, 0, 128, 128))


@fault("u55")
def tall_kernel():
    return convolved(g.input((1, 90, 2, 4), INT8), 8, (80, 1))


@fault("u55")
def tall_pool():
    return g.max_pool(g.input((1, 310, 1, 8), INT16), (300, 1))


@fault("u55")
def reverse_of_int32():
    return g.emit("REVERSE", [g.input(IMAGE, INT32)], IMAGE, INT32, axis=2)


@fault("u85")
def many_indices():
    return g.emit("GATHER", [g.input((1, 4, 1), INT8), g.input((1, 66000), INT32)], (1, 66000, 1), INT8)


# Refusals and schedules


@fault("u55")
def maximum_of_int32():
    return g.elementwise("MAXIMUM", g.input(IMAGE, INT32), g.input(IMAGE, INT32))


@fault("u55", "u85")
def pool_of_many_channels():
    return g.max_pool(g.input((1, 1, 1, 66000), INT8), (1, 2), (1, 3), (0, 0, 1, 0))


@fault("u85-1024")
def reversed_channels():
    y = convolved(g.input((1, 1, 108, 8), INT8), 12)
    return g.emit("REVERSE", [y], y.shape, y.encoding, axis=3)


@fault("u55", optimize="Size")
def stripe_of_padding():
    return convolved(convolved(g.input((1, 32, 16, 4), INT8), 32), 4, pad=(3, 3, 0, 0))


@fault("u55", "u85", optimize="Size", disable_feature="Grouping")
def overwritten_rows():
    wide = convolved(g.input((1, 48, 16, 4), INT8), 32, (3, 3), pad=(1, 1, 1, 1))
    shifted = narrow("ADD", wide, g.constant(torch.ones(1, 1, 1, 32, dtype=torch.int8), INT8), gain=0.5)
    return convolved(convolved(shifted, 32, (2, 2), stride=(2, 2), pad=(1, 1, 1, 1)), 4)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for each in FAULTS:
        graph, examples = each.subject()
        (folder / f"{each.build.__name__}.tosa").write_bytes(serialize(graph).content)
        inputs, outputs = examples[-1]
        arrays = {f"input_{index}": x for index, x in enumerate(inputs)}
        np.savez(folder / each.build.__name__, **arrays, **{f"output_{index}": y for index, y in enumerate(outputs)})
