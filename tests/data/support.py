"""Reads a whole table at once, for tests to inspect."""

from dataclasses import dataclass

import numpy as np

from tinyforest.data.inputs import create_inputs
from tinyforest.data.options import ReadOptions
from tinyforest.data.source import NoteCollector
from tinyforest.data.table import open_table


@dataclass
class TableContents:
    columns: tuple
    ids: tuple
    options: ReadOptions
    rows: list  # None for NaN, so that rows compare
    labels: list
    text: dict
    errors: dict
    notes: str


def read_table(sources, options=None, columns=None, **arguments):
    with open_table(sources, options or ReadOptions(), columns, **arguments) as table:
        batches = list(table.iter_batches())
    positions = [position for batch in batches for position in batch.positions]
    assert positions == list(range(len(positions)))
    return TableContents(
        table.columns,
        table.ids,
        table.options,
        [
            [None if np.isnan(value) else value for value in row]
            for batch in batches
            for row in batch.values.tolist()
        ],
        [label for batch in batches for label in batch.labels.tolist()],
        {
            name: [cell for batch in batches for cell in batch.text[name].to_pylist()]
            for name in (batches[0].text if batches else ())
        },
        {position: error for batch in batches for position, error in batch.errors.items()},
        " ".join(table.notes),
    )


def get_sample_rate(path):
    """Return the rate in Hz that the file itself states."""
    (entry,), _ = create_inputs([path], None)
    with entry.open_source(ReadOptions(), (), NoteCollector()) as source:
        return source.sample_rate
