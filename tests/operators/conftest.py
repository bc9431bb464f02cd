import pytest

from .harness import Harness


@pytest.fixture(scope="package")
def harness():
    with Harness() as running:
        yield running
