"""Cases from the samples that PyTorch tests its own operators with."""

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from .case import Case

OPINFOS = {info.full_name: info for info in op_db}


def opinfo_cases(name, dtype=torch.float32):
    """Without the samples that hold empty tensors or values that are not finite, which armc refuses."""
    info = OPINFOS[name]
    torch.manual_seed(0)
    for number, sample in enumerate(info.sample_inputs("cpu", dtype)):
        leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        # The first operand is the model's input and the others are constants, or every other time all are inputs.
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        given = places if number % 2 else places[:1]

        def function(*inputs, leaves=leaves, structure=structure, given=given):
            replaced = dict(enumerate(leaves)) | dict(zip(given, inputs, strict=True))
            first, args, kwargs = tree_unflatten(list(replaced.values()), structure)
            return info.op(first, *args, **kwargs)

        inputs = [leaves[place].contiguous() for place in given]
        tensors = [*(leaves[place] for place in places), *tree_leaves(function(*(x.clone() for x in inputs)))]
        if given and all(isinstance(x, torch.Tensor) and x.numel() and x.isfinite().all() for x in tensors):
            yield Case(f"{name}-{number}", function, *(x.clone for x in inputs), slack=12)
