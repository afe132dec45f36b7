"""A time that shares its quoted cell with the first reading."""

import pytest

from tests.data.support import read_table


@pytest.mark.parametrize(
    ("first_cell", "expected"),
    [
        ("24.5C", [24.5, 23.25, 22]),
        ("-24", [-24, 23.25, 22]),
        ("+0100", [23.25, 22]),
        ("+05:30", [23.25, 22]),
    ],
)
def test_quoted_time_is_split_from_a_reading_but_not_from_a_utc_offset(tmp_path, first_cell, expected):
    lines = (f'"2024-03-30 06:00:{second:02} {first_cell}"," 23.25C"," 22C"\n' for second in range(30))
    (tmp_path / "log.csv").write_text("".join(lines))
    assert [list(row) for row in read_table(tmp_path / "log.csv").rows] == [expected] * 30
