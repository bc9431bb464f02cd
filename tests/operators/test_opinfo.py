import pytest

from .opinfo import opinfo_cases

NAMES = "add amax cat clamp cumsum gather index_select nn.functional.conv_transpose2d nn.functional.avg_pool2d roll var"


@pytest.mark.parametrize("name", NAMES.split())
def test_pytorchs_own_samples(harness, name):
    cases = list(opinfo_cases(name))
    assert cases
    for case in cases[:: -(-len(cases) // 5)]:
        harness.verify(case, "fp")
