"""Consecutive rows from one source, with their labels and categories.

Arrow is imported only for batches that have text, so that plain arrays never load it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tinyforest.common.arrays import Bools, Ints, Labels, Rows
from tinyforest.common.errors import TinyforestError
from tinyforest.data.names import truncate_text

if TYPE_CHECKING:
    import pyarrow as pa

FAULT, NORMAL, UNLABELLED = 1, 0, -1
INVALID_LABEL = -2
LABELS_BY_WORD = (  # spreadsheets translate true and false
    dict.fromkeys(("1", "true", "yes", "anomaly", "wahr", "vrai", "verdadero"), FAULT)
    | dict.fromkeys(("0", "false", "no", "normal", "falsch", "faux", "falso"), NORMAL)
    | dict.fromkeys(("", "nan", "na", "n/a", "<na>", "null"), UNLABELLED)
)


@dataclass(frozen=True)
class Batch:
    values: Rows  # rows x readings; NaN where a cell was empty or not a number
    labels: Labels
    positions: Ints  # each row's index in the whole input
    source_index: int = 0  # rows of different sources are not adjacent in time
    text: dict[str, pa.Array] = field(default_factory=dict)  # id, category and echoed cells, as written
    errors: dict[int, str] = field(default_factory=dict)  # position -> why that row is unusable
    recording_numbers: Ints | None = None  # per row; within a category, it changes at a gap or a reset
    file_position: int = 0  # the position of the first row of the file that holds these rows

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, indices: Ints) -> Self:
        """Return the rows at `indices`, which count from the start of this batch."""
        positions = self.positions[indices]
        error_positions = self.errors.keys() & positions.tolist() if self.errors else ()
        return replace(
            self,
            values=self.values[indices],
            labels=self.labels[indices],
            positions=positions,
            recording_numbers=None if self.recording_numbers is None else self.recording_numbers[indices],
            text=self._take_text(indices) if self.text else {},
            errors={position: self.errors[position] for position in sorted(error_positions)},
        )

    def get_usable_mask(self) -> Bools:
        """Return, for each row, whether it is finite and free of errors, and so can be trained on."""
        usable: Bools = np.all(np.isfinite(self.values), axis=1)
        if self.errors:
            usable &= ~np.isin(self.positions, list(self.errors))
        return usable

    def _take_text(self, indices: Ints) -> dict[str, pa.Array]:
        from tinyforest.data import arrow

        rows = arrow.from_numpy(indices)
        return {name: cells.take(rows) for name, cells in self.text.items()}


def group_by_category(batch: Batch, names: Sequence[str]) -> Iterator[tuple[tuple[str, ...], Ints]]:
    """Yield each combination of values in the columns `names`, with its ascending row indices.

    Without `names`, all rows form one group.
    """
    if not len(batch):
        return
    if not names:
        yield (), np.arange(len(batch))
        return
    from tinyforest.data import arrow

    columns = [batch.text[name].dictionary_encode() for name in names]
    codes = np.array([arrow.to_numpy(column.indices) for column in columns])
    order = np.lexsort(codes)
    starts = np.flatnonzero(np.diff(codes[:, order], prepend=-1).any(axis=0))
    first_rows = arrow.from_numpy(order[starts])
    values = zip(*(batch.text[name].take(first_rows).to_pylist() for name in names), strict=True)
    yield from zip(values, np.split(order, starts[1:]), strict=True)


def parse_label(cell: str) -> int:
    """Return the label that `cell` spells, or INVALID_LABEL."""
    if (word := cell.strip().lower()) in LABELS_BY_WORD:
        return LABELS_BY_WORD[word]
    try:
        return {1.0: FAULT, 0.0: NORMAL}[float(word.replace(",", "."))]
    except KeyError, ValueError:
        return INVALID_LABEL


def parse_label_array(values: Any) -> Labels:
    """Convert one value per row, as in a file. None, NaN and -1 also mean unlabelled."""
    if isinstance(values, str):
        raise TinyforestError(f"labels takes a value for each row: to name a column, give label={values!r}")
    cells = np.asarray(values).reshape(-1)
    if cells.dtype.kind in "biuf":
        masks = [cells == 1, cells == 0, (cells == -1) | np.isnan(cells)]
        labels = np.select(masks, [FAULT, NORMAL, UNLABELLED], INVALID_LABEL)
    else:
        words, inverse = np.unique(cells.astype(str), return_inverse=True)
        word_labels = [UNLABELLED if word in ("None", "-1") else parse_label(word) for word in words]
        labels = np.array(word_labels)[inverse]
    for row in np.flatnonzero(labels == INVALID_LABEL)[:1]:
        raise create_label_error(f"labels[{row}]", str(cells[row]))
    is_mostly_faults = 2 * np.count_nonzero(labels == FAULT) > len(labels) and NORMAL not in labels
    if is_mostly_faults and any(str(cell).startswith("-1") for cell in cells[labels == UNLABELLED]):
        raise TinyforestError(
            "labels are mostly 1 and otherwise -1, as in scikit-learn (1 normal, -1 outlier), "
            "but here 1 is a fault, 0 normal and -1 unlabelled: give labels == -1"
        )
    return labels.astype(np.int8)


def create_label_error(location: str, cell: str) -> TinyforestError:
    return TinyforestError(
        f'{location} has the label "{truncate_text(cell)}": write 1/0, true/false, yes/no or anomaly/normal, '
        "or leave the cell empty"
    )


def check_label_count(labels: Labels | None, row_count: int) -> None:
    if labels is not None and len(labels) != row_count:
        raise TinyforestError("there are not as many labels as rows: give one for each row")
