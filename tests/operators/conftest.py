import pytest

from .harness import Harness
from .streams import Bench


@pytest.fixture(scope="package")
def harness():
    with Harness() as running:
        yield running


@pytest.fixture(scope="package")
def bench():
    with Bench() as running:
        yield running
