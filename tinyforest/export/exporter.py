"""Generates a model's C, checks its size and its outputs, and only then writes the export."""

import re
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import ceil, inf
from pathlib import Path
from typing import Any

from tinyforest.codegen.budget import Budget
from tinyforest.codegen.cost import Cost
from tinyforest.codegen.generator import render_explain_section, render_library
from tinyforest.codegen.library import LibraryContext, LibraryInterface, SectionRenderer
from tinyforest.codegen.sample_rate import render_rate_section
from tinyforest.codegen.sampling_queue import render_queue_section
from tinyforest.codegen.templating import derive_library_name, validate_library_name
from tinyforest.common.arrays import Rows
from tinyforest.common.boards import CORES, Board
from tinyforest.common.errors import TinyforestError
from tinyforest.common.progress import track_task
from tinyforest.common.units import quote_path
from tinyforest.evaluation.report import render_report
from tinyforest.export.directory import ExportDirectory
from tinyforest.export.project import (
    SKETCH_PATH,
    render_project,
    render_self_test_section,
    select_self_test_cases,
)
from tinyforest.features.pipeline import FeaturePipeline
from tinyforest.model.file import encode_model
from tinyforest.model.hashing import compute_pipeline_hash
from tinyforest.model.option_table import EXPORT_OPTIONS
from tinyforest.model.schema import Model
from tinyforest.toolchain.compilers import (
    HOST_COMPILER_HINT,
    BuildError,
    MissingToolError,
    find_host_compiler,
)
from tinyforest.toolchain.linker import measure_board_flash
from tinyforest.verification.comparison import Comparison, Verification
from tinyforest.verification.manifest import get_source_directory
from tinyforest.verification.vectors import VectorSet
from tinyforest.verification.verify import read_input_batches, verify_on_host

MODEL_FILE = "model.json"
DEFAULT_FLEET_NAME = "detector"
MAX_VERIFIED_BATCHES = 2  # `verify --data` checks a whole log
MAX_ESTIMATE_RATIO = 4  # no estimate is this far above the linked size, so refuse without compiling


@dataclass(frozen=True)
class Export:
    """A finished export. The fields are JSON keys."""

    folder: Path
    name: str
    board: str | None
    model_hash: str
    model_file: Path
    optimize: str
    cost: Cost  # estimated upper bounds
    linked_flash: int | None  # bytes; None if it could not be linked for the board
    verification: Verification | None  # None without a host compiler
    notes: list[str]
    next_steps: list[str]


def prepare_export(model: Model, overrides: Mapping[str, Any]) -> Model:
    """Return `model` with the same trees under `overrides`, whose keys must be in EXPORT_OPTIONS."""
    options = model.options.override(overrides, EXPORT_OPTIONS)
    board = model.resolve_board(options)
    is_retargeted = (
        board != model.board
        or overrides.keys() & {"flash", "ram"}
        or options.loadable != model.options.loadable
    )
    budget = None if is_retargeted else model.budget
    model = model.replace(options=options.without_dialect(), board=board, budget=budget)
    if overrides.get("input"):
        model.require_input_fits(overrides["input"])
        model = model.with_input(overrides["input"])
    return model if overrides.get("threshold") is None else model.with_threshold(overrides["threshold"])


def check_destination(directory: Path, name: str | None = None) -> None:
    """Raise, before a long training run, if an export called `name` could not be written to `directory`."""
    destination = ExportDirectory(directory)
    name = _resolve_name(destination, name)
    if destination.previous_manifest:
        destination.require_unedited_sources(name, {})


def export_model(model: Model, directory: Path, logs: Sequence[Path] = (), **dialect: Any) -> Export:
    """Write `model` as C and a project in `directory`, which any error leaves unchanged.

    The C is also verified on the model's reservoir or else on the start of `logs`, read with `dialect`.
    """
    category, destination = model.get_single_category(), ExportDirectory(directory)
    integer_model, board, budget = category.integer_model, model.board, model.explicit_budget
    integer_model.schema.pipeline.require_exportable()
    category.require_no_profile()
    name = _resolve_name(destination, model.options.name)
    cost = budget.estimate_cost(integer_model)
    _require_within(cost.ram, "B of RAM", "--ram", budget.ram, board, board.ram if board else None)
    _require_within(cost.cycles, "cycles", "--max-cycles", budget.cycles)
    if cost.flash > MAX_ESTIMATE_RATIO * min(budget.flash or inf, (board and board.flash) or inf):
        _require_flash_within(cost.flash, "estimated", budget, board)
    budget.check_array_sizes(integer_model)

    vectors = VectorSet.create(integer_model)
    cases = select_self_test_cases(integer_model, vectors)
    sections: list[SectionRenderer] = [
        partial(render_rate_section, model.options.rate),
        render_queue_section,
        render_explain_section,
        partial(render_self_test_section, cases),
    ]
    thresholds = category.metrics.get_supported_thresholds() if category.metrics else None
    sources = render_library(
        integer_model,
        name,
        category.model_hash,
        budget.optimize,
        sections,
        thresholds,
        compute_pipeline_hash(integer_model),
    )
    with tempfile.TemporaryDirectory(prefix="tinyforest-") as build_directory:
        for file, text in sources.items():
            Path(build_directory, file).write_bytes(text.encode())
        batches = _get_verification_batches(model, logs, dialect)
        comparison = Comparison(Path(build_directory), name, category, vectors, batches)
        linked_flash, notes = _check_flash(Path(build_directory), comparison.interface, cost, budget, board)
        verification = verify_on_host(comparison) if find_host_compiler() else None
    if not verification:
        notes.insert(0, f"Not verified, since no C compiler was found: {HOST_COMPILER_HINT}.")

    shareable = model.to_shareable()
    model_bytes = encode_model(shareable)
    model_file = _choose_model_file(destination, name, model_bytes)
    library = LibraryContext(integer_model, name, category.model_hash)
    files = render_project(library, sources, board, cases[0].rows[0], model.options.rate)
    report = render_report(shareable, model.options.name or directory.resolve().name)
    files |= {"report.html": report.encode(), model_file: model_bytes}
    notes += destination.write_files(name, board, model_file, files)
    notes += _create_rate_notes(integer_model.schema.pipeline, cost, board, model.options.rate)
    return Export(
        folder=directory,
        name=name,
        board=board.id if board else None,
        model_hash=category.model_hash,
        model_file=directory / model_file,
        optimize=model.options.optimize,
        cost=cost,
        linked_flash=linked_flash,
        verification=verification,
        notes=notes,
        next_steps=_list_next_steps(directory, name, board)
        + _list_learning_steps(directory, comparison.interface, name),
    )


def export_categories(model: Model, directory: Path) -> Iterator[Export]:
    """Export each trained category to a subdirectory. All share one C name, so one firmware fits all."""
    model.require_categories()
    model = model.replace(options=model.options.replace(name=model.options.name or DEFAULT_FLEET_NAME))
    with track_task("Exporting", len(model.category_names)) as advance:
        for category in model.category_names:
            yield export_model(model.for_category(category), directory / to_file_name(category))
            advance(1)


def to_file_name(category: str) -> str:
    """Valid on every operating system, and unique even where case is ignored."""
    slug = re.sub(r"[^a-z0-9_-]+", "_", category.lower())[:64]
    if slug == category and not re.fullmatch(r"con|prn|aux|nul|com\d|lpt\d|-.*", slug):
        return slug
    return f"{slug.lstrip('-')}-{zlib.crc32(category.encode()):08x}"


def _resolve_name(destination: ExportDirectory, name: str | None) -> str:
    if name is not None:
        return validate_library_name(name)
    previous = destination.previous_manifest
    return previous.name if previous else derive_library_name(destination.path.resolve().name)


def _check_flash(
    source_directory: Path, interface: LibraryInterface, cost: Cost, budget: Budget, board: Board | None
) -> tuple[int | None, list[str]]:
    """Check the linked size against the limits, or else the estimate. Return the linked size and notes."""
    linked_flash, reason = None, "there is no --board to link for"
    if board:
        try:
            linked_flash = measure_board_flash(source_directory, interface, board)
        except MissingToolError as error:
            reason = (
                str(error) if CORES[board.core].compiler else f"no compiler for {board.core} is supported"
            )
        except BuildError as error:
            reason = str(error)
    flash, basis = (cost.flash, "estimated") if linked_flash is None else (linked_flash, "linked")
    _require_flash_within(flash, basis, budget, board)
    return linked_flash, [f"The flash size is estimated, since {reason}."] if linked_flash is None else []


def _require_flash_within(flash: int, basis: str, budget: Budget, board: Board | None) -> None:
    _require_within(
        flash, f"B of flash ({basis})", "--flash", budget.flash, board, board.flash if board else None
    )


def _require_within(
    amount: int,
    unit: str,
    option: str,
    option_limit: int | None,
    board: Board | None = None,
    board_limit: int | None = None,
) -> None:
    for limit, source in ((option_limit, f"{option} allows"), (board_limit, f"{board and board.id} has")):
        if limit is not None and amount > limit:
            raise TinyforestError(
                f"the detector needs {amount:,} {unit} and {source} {limit:,}: allow more, "
                "or choose fewer trees with tinyforest select, giving it this board and budget"
            )


def _get_verification_batches(model: Model, logs: Sequence[Path], dialect: dict[str, Any]) -> Iterable[Rows]:
    category = model.get_single_category()
    if category.reservoir and category.schema.pipeline.is_identity:  # otherwise it holds features
        return [category.schema.input_ranges.number_type.cast(category.reservoir.values)]
    files = [log for log in logs if log.is_file()]  # a pipe cannot be read twice
    return islice(read_input_batches(model, files, **dialect), MAX_VERIFIED_BATCHES) if files else []


def _choose_model_file(destination: ExportDirectory, name: str, model_bytes: bytes) -> str:
    """Avoid the user's own model.json, which may contain training rows that the export's copy lacks."""
    for path in (MODEL_FILE, f"{name}.model.json"):
        if destination.can_write(path, model_bytes):
            return path
    raise TinyforestError(
        f"{destination.path / path} was changed since the last export: move it out of that directory"
    )


def _create_rate_notes(
    pipeline: FeaturePipeline, cost: Cost, board: Board | None, rate: float | None
) -> list[str]:
    if pipeline.is_stateful and not rate:
        return [
            "The example sketch does not know the log's rate: set its SAMPLE_MICROS, or train with --rate."
        ]
    if not (board and board.mhz and rate) or cost.cycles <= (period := int(board.mhz * 1e6 / rate)):
        return []
    settings = pipeline.settings
    if settings.hop_length > 1:  # only some pushes are slow
        is_gap_sensitive = settings.overlap_count > 0 or settings.highpass_cutoff is not None
        effect = (
            ", which causes false alarms with overlapping windows or --highpass" if is_gap_sensitive else ""
        )
        hint = (
            f"a polling sketch skips the samples that are due meanwhile{effect}. To lose none, call "
            "queue_write from a timer or DMA interrupt and queue_process from the main loop, "
            "as the example Sample does"
        )
    elif pipeline.is_stateful:
        hint = "record and train at a lower rate, or use a faster board"
    else:
        hint = f"score one row in {ceil(cost.cycles * rate / (board.mhz * 1e6)):,}, or use a faster board"
    return [f"At {rate:g} Hz a sample has {period:,} cycles, and a call may take {cost.cycles:,}: {hint}."]


def _list_next_steps(directory: Path, name: str, board: Board | None) -> list[str]:
    if not (board and board.platform):
        return [f"Add {name}.h and {name}.c from {directory / get_source_directory(name)} to your build."]
    quoted = quote_path(directory)
    return [
        f"Fill in read_sensors() in {directory / SKETCH_PATH}, then run: tinyforest flash {quoted}",
        f"Or add {directory / f'{name}.zip'} to the Arduino IDE, and open its example Detect.",
        f"To check the board: tinyforest flash {quoted} --harness; tinyforest verify {quoted} --on PORT",
    ]


def _list_learning_steps(directory: Path, interface: LibraryInterface, name: str) -> list[str]:
    if not interface.can_learn:
        return []
    sketch = directory / "lib" / name / "examples/Learn/Learn.ino"
    return [f"To learn each unit's baseline, start from {sketch}: only {name}_profile_* calls use a profile."]
