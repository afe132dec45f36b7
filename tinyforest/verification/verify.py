"""Verifies an export against its model: on the host, on an emulator, or on a board."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tinyforest.codegen.status import Status
from tinyforest.codegen.templating import format_bytes
from tinyforest.common.arrays import Rows
from tinyforest.common.boards import DEFAULT_BAUD, Board, load_board
from tinyforest.common.errors import TinyforestError
from tinyforest.common.progress import track_task
from tinyforest.common.units import quote_path
from tinyforest.inference.routing import open_data
from tinyforest.model.file import load_model
from tinyforest.model.schema import Model
from tinyforest.quantization.reference import TestOutput
from tinyforest.toolchain.driver import TooLargeError, build_for_host
from tinyforest.verification.blob import Blob, read_blob
from tinyforest.verification.comparison import Comparison, TimingSummary, Verification
from tinyforest.verification.manifest import (
    MismatchError,
    find_header,
    get_source_directory,
    match_model_to_header,
    read_header,
    read_manifest,
    require_manifest,
)
from tinyforest.verification.profile_vectors import PROFILE_FUNCTION, trim_commands
from tinyforest.verification.vectors import VectorSet

if TYPE_CHECKING:
    from tinyforest.device.harness import HarnessClient

type RunTimings = Mapping[str, tuple[int, int, int]]  # total, call count and maximum, by entry point

PORT_TIMEOUT = 10.0  # seconds
MAX_PORT_BYTES = 1 << 16  # of test vectors: about half a minute at 115200 baud


def verify_export(
    directory: str | os.PathLike[str],
    data: Any = None,
    on: str = "host",
    *,
    model: Model | None = None,
    board: str | os.PathLike[str] | None = None,
    baud: int | None = None,
    timeout: float = PORT_TIMEOUT,
    all_rows: bool = False,
    blob: str | os.PathLike[str] | None = None,
    **read_options: Any,
) -> Verification:
    """Compare the C in `directory` with Python on test vectors and `data`. Raises MismatchError.

    `on` is "host", "emulator" (of `board`, by default the export's) or a serial port, which gets `timeout`
    seconds per reply and, unless `all_rows`, at most MAX_PORT_BYTES of test vectors. With `model`,
    `directory` may be any that contains NAME.h and NAME.c. The C first loads the file `blob`, if given.
    """
    directory = Path(directory)
    if model and not read_manifest(directory):
        header_path, target_board = find_header(directory, model), model.board
    else:
        manifest = require_manifest(directory)
        header_path = directory / get_source_directory(manifest.name) / f"{manifest.name}.h"
        model, target_board = model or load_model(directory / manifest.model_file), manifest.board
    model = match_model_to_header(header_path, model)
    category, target_board = model.get_single_category(), load_board(board) if board else target_board
    if blob is not None and "_MAX_BLOB_BYTES" not in read_header(header_path):
        raise TinyforestError(f"{directory} cannot load a blob: export its model again with --loadable")
    loaded = None if blob is None else read_blob(Path(blob), category.integer_model)
    integer_model = (loaded or category).integer_model
    vectors = VectorSet.create(integer_model)
    batches = () if data is None else read_input_batches(model, data, **read_options)
    comparison = Comparison(header_path.parent, header_path.stem, category, vectors, batches, loaded)
    if on == "host":
        return _verify_in_each_memory(comparison, verify_on_host)
    if on == "emulator":
        return _verify_in_each_memory(comparison, partial(_verify_on_emulator, board=target_board))
    if not all_rows:
        comparison = replace(comparison, vectors=vectors.subsample(integer_model, MAX_PORT_BYTES))
    hint = f"run tinyforest flash {quote_path(directory)} --harness, or upload the library's Harness example"
    baud = baud or (target_board.baud if target_board else DEFAULT_BAUD)
    has_small_buffer = target_board is not None and target_board.core == "avr-tiny"
    verification = _verify_on_port(comparison, on, baud, timeout, hint, has_small_buffer)
    if len(vectors.rows) > verification.built_rows:
        verification.notes.append(
            f"To save time, that is a sample of the {len(vectors.rows):,} test vectors; --all-rows sends all."
        )
    return verification


def read_input_batches(model: Model, data: Any, **read_options: Any) -> Iterator[Rows]:
    """Yield `data` in batches (rows x inputs) of the type that the C of `model` takes."""
    number_type = model.get_single_category().schema.input_ranges.number_type
    with open_data(model, data, read_options, read_labels=False) as table:
        for batch in table.iter_batches():
            yield number_type.cast(batch.values)


def verify_on_host(comparison: Comparison) -> Verification:
    """Compile the C of `comparison` for the host, and check all of its functions."""
    functions = [case.function for case in comparison.function_cases]
    with (
        track_task("Verifying the C"),
        build_for_host(comparison.source_directory, comparison.interface, functions=functions) as build,
    ):
        return comparison.check_target("host", "on this computer", build.run, build.call)


def _verify_in_each_memory(
    comparison: Comparison, verify: Callable[[Comparison], Verification]
) -> Verification:
    """Run `verify` and, if there is a blob, do so with it in flash and again with it copied to RAM."""
    if not comparison.blob:
        return verify(comparison)
    with tempfile.TemporaryDirectory(prefix="tinyforest-") as build_directory:
        for suffix in "hc":
            shutil.copy(comparison.source_directory / f"{comparison.name}.{suffix}", build_directory)
        Path(build_directory, "driver-blob.inc").write_bytes(format_bytes(comparison.blob.content).encode())
        comparison = replace(comparison, source_directory=Path(build_directory))
        verification = verify(comparison)
        try:
            verify(replace(comparison, blob_memory="ram", data_batches=()))
        except TooLargeError:
            verification.notes.append(
                "The blob was loaded from flash only, as it does not fit this chip's RAM."
            )
    return verification


def _load_on_port(client: HarnessClient, blob: Blob) -> None:
    status, model_id = client.load_blob(blob.content)
    if status == Status.BAD_LENGTH:
        raise TinyforestError(
            f"the harness on {client.port.name} has too little RAM for a blob of {len(blob.content):,} B: "
            "verify it with --on emulator"
        )
    if (status, model_id) != (Status.OK, blob.model_hash):
        raise MismatchError(
            f"the board on {client.port.name} gave the status {status.name} and model {model_id} "
            f"for the blob of model {blob.model_hash}: {client.hint}"
        )


def _verify_on_emulator(comparison: Comparison, board: Board | None) -> Verification:
    from tinyforest.toolchain.emulator import Emulator
    from tinyforest.toolchain.linker import measure_board_flash

    if not board:
        raise TinyforestError("this detector was exported for no board: choose what to emulate with --board")
    emulator = Emulator(comparison.source_directory, comparison.interface, board.core)
    timings: list[RunTimings] = []
    stack: dict[str, int] = {}

    def run_and_measure(rows: Rows) -> TestOutput:
        result = emulator.run(rows)
        cycles = result.cycles.items()
        timings.append({entry: (int(each.sum()), len(each), int(each.max())) for entry, each in cycles})
        stack.update({entry: max(peak, stack.get(entry, 0)) for entry, peak in result.stack.items()})
        return result.outputs

    return replace(
        comparison.check_target("emulator", f"on {emulator.description}", run_and_measure, emulator.call),
        cycles=_summarize_timings(timings),
        cycles_are_exact=emulator.exact_cycles,
        stack=stack,
        linked_flash=measure_board_flash(
            comparison.source_directory, replace(comparison.interface, blob_memory=None), board
        ),
    )


def _verify_on_port(
    comparison: Comparison, port_name: str, baud: int, timeout: float, hint: str, has_small_buffer: bool
) -> Verification:
    from tinyforest.device.harness import HarnessClient
    from tinyforest.device.port import open_port

    timings: list[RunTimings] = []

    def run_and_measure(rows: Rows) -> TestOutput:
        output = client.run(rows)
        micros = client.read_timings().items()
        timings.append({entry: (total, len(rows), maximum) for entry, (total, maximum) in micros})
        return output

    def run_commands(_: str, commands: Rows) -> TestOutput:
        return client.run_commands(trim_commands(comparison.category.integer_model, commands), len(commands))

    with open_port(port_name, baud) as port:
        client = HarnessClient(port, comparison.interface, timeout, hint, has_small_buffer)
        if (actual := client.read_model_hash()) != (expected := comparison.category.model_hash):
            raise MismatchError(
                f"the board on {port_name} holds another model ({actual}, not {expected}): {hint}"
            )
        if comparison.blob:
            _load_on_port(client, comparison.blob)
        verification = comparison.check_target(
            port_name,
            f"on the board at {port_name}",
            run_and_measure,
            run_commands if comparison.interface.can_learn else None,
            PROFILE_FUNCTION,
        )
    return replace(verification, microseconds=_summarize_timings(timings), repeated_frames=client.retry_count)


def _summarize_timings(runs: list[RunTimings]) -> dict[str, TimingSummary]:
    """The first run is of the test vectors, which count toward the mean only if there is no data."""
    summaries = {}
    for entry in runs[0]:
        total, call_count, _ = np.sum([run[entry] for run in runs[1:] or runs], axis=0)
        maximum = max(run[entry][2] for run in runs)
        summaries[entry] = TimingSummary(round(float(total / call_count), 1), maximum)
    return summaries
