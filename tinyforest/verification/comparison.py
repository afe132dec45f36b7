"""Compares the outputs of compiled C with Python's, and reports the first difference."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from tinyforest.codegen.library import BlobMemory, LibraryInterface
from tinyforest.common.arrays import Ints, Rows
from tinyforest.model.schema import CategoryModel
from tinyforest.quantization.reference import TestOutput, compute_expected_output
from tinyforest.toolchain.driver import CrashError, TooLargeError
from tinyforest.verification.blob import Blob
from tinyforest.verification.manifest import MismatchError, read_header
from tinyforest.verification.profile_vectors import PROFILE_FUNCTION, create_data_script
from tinyforest.verification.vectors import FunctionCase, VectorSet, create_function_cases

type EntryPointRunner = Callable[[Rows], TestOutput]
type FunctionRunner = Callable[[str, Rows], TestOutput]

MAX_PRINTED_INPUTS = 8
BLOB_FUNCTIONS = ("score_features", "queue_process")  # with the entry points, all that read a loaded blob


@dataclass(frozen=True)
class TimingSummary:
    mean: float
    most: int  # the maximum


@dataclass(frozen=True)
class Verification:
    """A comparison that found no difference. Measurements are by entry point; the fields are JSON keys."""

    on: str  # host, emulator, or the port
    where: str  # the same in prose
    model_hash: str
    built_rows: int  # the number of test vectors
    data_rows: int
    functions: list[str]
    cycles: dict[str, TimingSummary] = field(default_factory=dict)
    cycles_are_exact: bool | None = None
    stack: dict[str, int] = field(default_factory=dict)
    linked_flash: int | None = None
    microseconds: dict[str, TimingSummary] = field(default_factory=dict)
    repeated_frames: int | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Comparison:
    """NAME.h and NAME.c in `source_directory`, and the model and rows to check them against."""

    source_directory: Path
    name: str
    category: CategoryModel
    vectors: VectorSet
    data_batches: Iterable[Rows]  # the user's rows; each batch starts from the initial state
    blob: Blob | None = None  # loaded in place of the parameters of `category`
    blob_memory: BlobMemory = "flash"

    @property
    def reference(self) -> CategoryModel | Blob:
        """What the C must agree with."""
        return self.blob or self.category

    @property
    def interface(self) -> LibraryInterface:
        interface = LibraryInterface.from_model(self.category.integer_model, self.name)
        return replace(interface, blob_memory=self.blob_memory) if self.blob else interface

    @cached_property
    def function_cases(self) -> list[FunctionCase]:
        header_text = read_header(self.source_directory / f"{self.name}.h")
        cases = create_function_cases(self.reference.integer_model, self.vectors.rows, self.name, header_text)
        return [case for case in cases if not self.blob or case.function in BLOB_FUNCTIONS]

    def check_target(
        self,
        on: str,
        where: str,
        run: EntryPointRunner,
        call: FunctionRunner | None = None,
        only: str | None = None,
    ) -> Verification:
        """Check the entry points through `run`, and the other functions through `call` if it is given.

        `call` may support `only` one function. `on` and `where` name the target, as in Verification.
        Raises MismatchError on any difference.
        """
        _check_rows(run, self.vectors, where, "test vector {:,}")
        data_row_count, cases = 0, list(self.function_cases) if call else []
        for rows in filter(len, self.data_batches):
            batch = VectorSet(rows, compute_expected_output(self.reference.integer_model, rows))
            _check_rows(run, batch, where, "row {:,} of the data", data_row_count)
            if self.interface.can_learn and not data_row_count:
                script = create_data_script(self.category.integer_model, rows)
                cases.append(FunctionCase(PROFILE_FUNCTION, *script.to_arrays()))
            data_row_count += len(rows)
        functions, notes = list(self.interface.entry_points), []
        if call:
            for case in (case for case in cases if only in (None, case.function)):
                try:
                    _check_function(call, case, where, f"{self.name}_{case.function}")
                    functions.append(case.function)
                except TooLargeError:
                    notes.append(f"{case.function} does not fit this chip, so it was not run.")
        row_counts = len(self.vectors.rows), data_row_count
        return Verification(
            on, where, self.reference.model_hash, *row_counts, list(dict.fromkeys(functions)), notes=notes
        )


def _check_rows(
    run: EntryPointRunner, vectors: VectorSet, where: str, row_format: str, row_offset: int = 0
) -> None:
    rows = vectors.rows

    def describe_row(index: int) -> str:
        return f"{row_format.format(row_offset + index + 1)} ({_format_row(rows[index])})"

    try:
        output = run(rows)
    except CrashError as error:
        problem = f"the C crashed or never returned on {describe_row(error.row_index)}"
        raise _create_mismatch_error(where, problem) from error
    expected, actual = _encode_output(vectors.expected, len(rows)), _encode_output(output, len(rows))
    if len(mismatches := np.flatnonzero(expected != actual)):
        first = int(mismatches[0])
        raise _create_mismatch_error(
            where,
            f"{describe_row(first)} gives {_format_code(actual[first])} in C and "
            f"{_format_code(expected[first])} in Python ({len(mismatches):,} of {len(rows):,} rows differ)",
        )


def _check_function(call: FunctionRunner, case: FunctionCase, where: str, symbol: str) -> None:
    try:
        output = call(case.function, np.ascontiguousarray(case.rows))
    except CrashError as error:
        raise _create_mismatch_error(where, f"{symbol} crashed or never returned") from error
    if len(mismatches := np.flatnonzero(output.raw != case.expected)):
        index = output.row_indices[mismatches[0]]
        problem = (
            f"{symbol} differs from Python on test vector {index + 1:,} ({_format_row(case.rows[index])})"
        )
        raise _create_mismatch_error(where, problem)


def _create_mismatch_error(where: str, problem: str) -> MismatchError:
    return MismatchError(f"mismatch {where}: {problem}; do not ship this C: export the model again")


def _encode_output(output: TestOutput, row_count: int) -> Ints:
    """For each input row, twice the score plus the verdict, or -1 if it has no output."""
    codes = np.full(row_count, -1)
    codes[output.row_indices] = 2 * output.raw + output.anomaly
    return codes


def _format_code(code: int) -> str:
    return "no output" if code < 0 else f"{code // 2} ({'anomaly' if code % 2 else 'normal'})"


def _format_row(row: Rows) -> str:
    return ", ".join(
        [*map(str, row[:MAX_PRINTED_INPUTS]), *(["..."] if len(row) > MAX_PRINTED_INPUTS else [])]
    )
