"""The passes that a right command stream needs. docs/vela-faults.md gives the fault behind each."""

from armc.backends.ethos_u.passes.repairs import barriers, int32, rescales, sizes
from armc.backends.ethos_u.targets import Target
from armc.registry import Pass


def repairs_for(target: Target) -> list[Pass]:
    common = [
        sizes.shorten_kernels,
        sizes.shorten_pools,
        sizes.store_long_padding,
        rescales.rescale_by_product,
        rescales.widen_explicitly,
        barriers.copy_slices,
        barriers.copy_before_concat,
        barriers.isolate_rescales,
        barriers.copy_reshaped_operands,
    ]
    if target.family == "u85":
        return [sizes.split_gathers, *common]
    arithmetic = [int32.shift_with_rounding, int32.extremes_by_sign, int32.abs_by_sign, int32.reverse_by_halves]
    return [*arithmetic, *common, barriers.copy_before_tables]
