"""Several threads, without letting their number change a result.

torch splits a sum by the number of its threads, which changes the last digits. So each operator gets one thread, and
the others work on whole batches or layers, whose results are put together in a fixed order.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_MOST_WORKERS = 6  # each holds a batch's activations
_workers = ContextVar("workers", default=1)


@contextmanager
def repeatable() -> Iterator[None]:
    """Hand torch's threads to `in_order`."""
    threads = torch.get_num_threads()
    token = _workers.set(max(_workers.get(), min(threads, _MOST_WORKERS)))
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        _workers.reset(token)


def in_order[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, without gradients, and a few items ahead on other threads."""
    function, workers = torch.no_grad()(function), _workers.get()
    if workers == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        yield from pool.map(function, items, buffersize=workers)
