"""Columns that cannot be readings: empty ones are left out, and all others are reported in one error."""

import re
from collections import defaultdict

import numpy as np

from tinyforest.common.arrays import Floats
from tinyforest.common.errors import TinyforestError
from tinyforest.common.units import format_count
from tinyforest.data.names import format_names, truncate_text
from tinyforest.data.source import Chunk

MAX_EMPTY_CELLS = 20
ACCOUNTING_NEGATIVE = re.compile(r"\(\d[\d.,]*\)|\d[\d.,]*-")


class RejectedColumns:
    """Checks the columns of one source against its first rows, `head`."""

    def __init__(self, source_name: str, head: Chunk) -> None:
        self.empty: list[str] = []
        self._source_name, self._head = source_name, head
        self._causes: defaultdict[str, dict[str, str]] = defaultdict(dict)  # hint -> column -> cause

    def check_column(self, name: str, values: Floats, text_cells: list[str], is_text: bool) -> bool:
        """Return whether the column can be a reading. `text_cells` are its cells that are not numbers."""
        error_count = len(self._head.row_errors)
        empty_count = int(np.isnan(values).sum()) - error_count
        # Leaving these rows out would leave out every negative reading.
        negatives = [cell for cell in text_cells if ACCOUNTING_NEGATIVE.fullmatch(cell)]
        if len(negatives) > max(1, len(text_cells) // 2):
            self._causes["put the minus sign in front"][name] = f"has numbers such as {negatives[0]}"
        elif is_text:
            hint = "give it to --id, --ignore, --category or --label"
            hint += ", or check --separator" * (len(self._head.numbers) == 1)
            self._causes[hint][name] = f'holds text such as "{truncate_text(text_cells[0])}", not numbers'
        elif error_count < len(values) and np.isnan(values).all():
            self.empty.append(name)
        elif empty_count > max(MAX_EMPTY_CELLS, len(values) / 2):
            self._causes["give it to --label if it marks faults, or to --ignore, or to --keep"][name] = (
                f"is empty in {empty_count:,} of the first {len(values):,} rows, which would be left out"
            )
        else:
            return True
        return False

    def report_columns(self) -> list[str]:
        """Raise one error that names every column that needs a role; otherwise return the notes."""
        problems = []
        for hint, causes in self._causes.items():
            (name, cause), *others = causes.items()
            also = f" (likewise {format_names(other for other, _ in others)})" if others else ""
            problems.append(f"column {name} of {self._source_name} {cause}{also}: {hint}")
        if problems:
            raise TinyforestError("; ".join(problems))
        if not self.empty:
            return []
        return [
            f"Left out {format_count(len(self.empty), 'column')} with no numbers in the first "
            f"{len(self._head.row_numbers):,} rows: {format_names(self.empty)}; "
            "use --keep if they come later."
        ]
