import subprocess
import sys

import pytest

from armc.errors import InputError
from armc.frontend.units import parse_count, parse_shape, parse_size


@pytest.mark.parametrize("text", ["1,3,8", "1x3X8", "[1, 3, 8]", "(1, 3, 8,)", " 1 3 8 ", "torch.Size([1, 3, 8])"])
def test_shapes(text):
    assert parse_shape(text) == (1, 3, 8)


def test_sizes_are_binary_and_counts_decimal():
    assert [parse_size(t) for t in ("100", "512K", "512 kb", "1.5MiB", "2MB")] == [100, 2**19, 2**19, 3 * 2**19, 2**21]
    assert [parse_count(t) for t in ("2M", "1.5e6", "250_000", "1.1k")] == [2_000_000, 1_500_000, 250_000, 1100]


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        *((parse_shape, text) for text in ("", "1,,3", "0,3", "-1,3", "N,3", "1.5")),
        *((parse_size, text) for text in ("", "-1K", "1,5M", "1.5", "2 Mbit", "inf")),
        (parse_count, "2MiB"),
    ],
)
def test_nonsense_is_refused(parse, text):
    with pytest.raises(InputError, match="is not a"):
        parse(text)


def test_imports_nothing_heavy():
    check = "import sys, armc.frontend.units; sys.exit(bool({'torch', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
