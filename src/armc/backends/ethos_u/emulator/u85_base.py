"""What the operations of the Ethos-U85 share: its scale registers, chaining, and the output stage."""

import math
from collections.abc import Callable

import numpy as np

from armc.backends.ethos_u.emulator import activations
from armc.backends.ethos_u.emulator.activations import Activation
from armc.backends.ethos_u.emulator.commands import Npu, field
from armc.backends.ethos_u.emulator.decoder import Action, Decoder
from armc.backends.ethos_u.emulator.errors import require
from armc.backends.ethos_u.emulator.memory import TABLE_BYTES, Shape
from armc.backends.ethos_u.emulator.operands import Operand, Values
from armc.backends.ethos_u.emulator.scaling import Rounding, Scale, uniform_scale

TILED, CHAINED, ABSENT = 0, 2, 3  # where a feature map is kept
ROUNDINGS = (
    Rounding.DOUBLE,
    Rounding.NATURAL,
    Rounding.DOUBLE_UPWARD,
    Rounding.AWAY_FROM_ZERO,
    Rounding.TOWARD_ZERO,
    Rounding.FLOOR,
)
TRANSPOSES = {0: (0, 1, 2), 1: (1, 0, 2), 2: (0, 2, 1), 3: (1, 2, 0), 6: (2, 0, 1), 7: (2, 1, 0)}
PLAIN_TABLES = {1: ("u1", 0), 4: ("i1", -128), 5: ("<i2", -128), 7: ("<i4", -128)}  # entries, and the lowest index
NARROWING_TABLE, WIDENING_TABLE = 8, 9
CURVES = {10: "tanh", 11: "sigmoid"}

Binary = Callable[[np.ndarray, np.ndarray], np.ndarray]


class U85Base(Decoder):
    def __init__(self, npu: Npu, sizes: dict[int, int]) -> None:
        super().__init__(npu, sizes)
        self.chain: dict[int, tuple[Shape, int]] = {}  # the shape and element size in each chaining buffer
        self.kept: Shape | None = None  # the accumulators that the last operation left

    def forget(self) -> None:
        super().forget()
        self.chain, self.kept = {}, None

    def storage(self, name: str) -> int:
        return field(self.registers[f"{name}_PRECISION"], 14, 2)

    def rounding(self, name: str) -> tuple[Rounding, int]:
        word = self.registers[f"{name}_SCALE"]
        require(word >> 45 < len(ROUNDINGS), "the rounding mode is unknown")
        return ROUNDINGS[word >> 45], field(word, 38, 5)

    def scale(self, name: str, multiplies: bool = True) -> Scale:
        word = self.registers[f"{name}_SCALE"]
        return uniform_scale(field(word, 0, 31) if multiplies else 1, field(word, 32, 6), *self.rounding(name))

    def operand(self, name: str, shape: Shape, pointwise: bool) -> Operand:
        storage, dtype = self.storage(name), self.dtype(name)
        if storage == TILED:
            return super().operand(name, shape, pointwise)
        require(storage == CHAINED, f"the {name} is stored in a way that is not modelled")
        number = self.registers[f"{name}_REGION"]
        require(self.chain.get(number) == (shape, dtype.itemsize), f"the {name} is not what its chaining buffer holds")
        return Operand(lambda machine: machine.chained[number].view(dtype), dtype, self.zero_point(name))

    def activation(self) -> Activation:
        dtype, word = self.dtype("OFM"), self.registers["ACTIVATION"]
        function, number = field(word, 0, 5), field(word, 5, 3)
        plain = Activation(self.number("OFM_ZERO_POINT", dtype), None if field(word, 12) else self.clip_limits(dtype))
        if function == 0:
            return plain
        if function in PLAIN_TABLES:
            entry, lowest = PLAIN_TABLES[function]
            length = 256 * np.dtype(entry).itemsize
            lookup = activations.plain_table(self.table(number * length, length), np.dtype(entry), lowest)
            return plain._replace(lookup=lookup)
        require(function in (NARROWING_TABLE, WIDENING_TABLE, *CURVES), "the activation function is unknown")
        table = self.table(number * TABLE_BYTES, TABLE_BYTES)
        if function in CURVES:
            require(dtype == np.int16 and plain.zero_point == 0, "tanh and sigmoid are modelled only for int16")
            return Activation(0, None, activations.curve(CURVES[function], table, self.clip_limits(dtype)))
        return plain._replace(lookup=activations.interpolating_table(table, function == NARROWING_TABLE))

    def store(self, values: Values) -> Action:
        shape, activation, word = self.ofm_shape, self.activation(), self.registers["OFM_PRECISION"]
        self.count(math.prod(shape))
        reverse, transpose = field(word, 9, 2), field(word, 11, 3)
        require(transpose in TRANSPOSES and not (reverse and transpose), "the order of the output is unknown")
        if self.storage("OFM") == CHAINED:
            require(not reverse and not transpose, "a chained output is reordered")
            number = self.registers["OFM_REGION"]
            self.chain[number] = shape, self.dtype("OFM").itemsize
            self.chained = True
            return self.output(values, activation, lambda machine, y: machine.chained.update({number: y}), shape)

        require(self.storage("OFM") == TILED, "the OFM is stored in a way that is not modelled")
        self.chain = {}
        if not (reverse or transpose):
            return self.output(values, activation, self.destination(shape).write, shape)
        order = TRANSPOSES[transpose]
        stored = shape[order[0]], shape[order[1]], shape[order[2]]
        axes = (0, *(1 + order.index(axis) for axis in range(3)))
        # An axis of one element can move or be reversed with no effect.
        moved = [axis for axis in order if shape[axis] > 1]
        reordered = shape[reverse - 1] > 1 if reverse else moved != sorted(moved)
        write = self.destination(stored, reordered).write
        return self.output(
            values, activation, write, stored, lambda y: np.flip(y, reverse) if reverse else y.transpose(axes)
        )
