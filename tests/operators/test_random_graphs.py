import pytest

from .harness import VARIANTS
from .random_graphs import random_case


@pytest.mark.parametrize("seed", range(40))
def test_random_graph(harness, seed):
    harness.verify(random_case(seed), list(VARIANTS)[seed % len(VARIANTS)])
