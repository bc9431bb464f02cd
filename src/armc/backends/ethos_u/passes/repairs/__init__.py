"""The passes that a right command stream needs. docs/vela-faults.md gives the fault behind each."""

from armc.backends.ethos_u.passes.bools import read_as_flag
from armc.backends.ethos_u.passes.repairs import barriers, int32, rescales, sharing, sizes, tables
from armc.backends.ethos_u.passes.rewriter import NpuRewriter
from armc.registry import Tally

_COMMON = (
    sizes.shorten_kernels,
    sizes.shorten_pools,
    sizes.split_pools,
    sizes.store_long_padding,
    sharing.tell_biases_apart,
    sharing.keep_reshaped_outputs,
    rescales.rescale_by_product,
    rescales.widen_explicitly,
    barriers.copy_slices,
    barriers.copy_before_concat,
    barriers.isolate_rescales,
    barriers.copy_reshaped_operands,
)
_U55 = (
    int32.shift_with_rounding,
    int32.clamp_in_16_bits,
    int32.extremes_by_sign,
    int32.abs_by_sign,
    int32.reverse_by_halves,
    *_COMMON,
    barriers.spread_first_scalars,
    tables.copy_before_tables,
    tables.forget_tables,
)
_U85 = (sizes.split_gathers, *_COMMON, barriers.copy_before_reverse, tables.unchain_tables)


def repair(g: NpuRewriter, tally: Tally) -> None:
    """No other pass may follow, since it could undo a repair."""
    for y in g.graph.outputs if g.target.family != "u85" else ():
        read_as_flag(y)  # an input that no operator reads has not been converted
    g.run(_U85 if g.target.family == "u85" else _U55, tally)
    g.run([rescales.multiply_in_16_bits], tally)
