import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tinyforest import TinyforestError
from tinyforest.common.units import parse_age, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (2048, 2048),
        ("2048", 2048),
        ("2KB", 2048),
        (" 2 kb", 2048),
        ("1.5K", 1536),
        ("1MiB", 2**20),
        ("90B", 90),
    ],
)
def test_parse_size_returns_bytes(text, size):
    assert parse_size(text, "--flash") == size


@pytest.mark.parametrize("text", ["", "-1", "2GB", "1,5KB", "KB", "1e3", "nan", "9" * 5000, "\u0662KB"])
def test_invalid_size_error_gives_example(text):
    with pytest.raises(TinyforestError, match=r"--flash .* such as 2048"):
        parse_size(text, "--flash")


def test_parse_age_requires_unit():
    assert [parse_age(age, "--expire") for age in ("90min", "12h", "1.5d")] == [5400, 43_200, 129_600]
    with pytest.raises(TinyforestError, match="30d"):
        parse_age("30", "--expire")


@settings(derandomize=True, database=None, deadline=None)
@given(st.text("0123456789.kKmMbBi -+e\n", max_size=8) | st.text())
def test_fuzzed_size_parses_or_raises_tinyforest_error(text):
    with contextlib.suppress(TinyforestError):
        assert parse_size(text, "--ram") >= 0
