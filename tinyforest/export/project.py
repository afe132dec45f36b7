"""Renders templates/project: the self-test, an Arduino library, a PlatformIO project and CMake targets."""

import io
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tinyforest.codegen.library import LibraryContext, LibraryInterface, LibrarySection
from tinyforest.codegen.sampling_queue import estimate_queue_rows
from tinyforest.common.arrays import Rows
from tinyforest.common.boards import Board
from tinyforest.common.files import FIRMWARE_DIRECTORY
from tinyforest.device.platformio import get_environment_name
from tinyforest.quantization.integer_model import INVALID_SCORE, IntegerModel
from tinyforest.quantization.reference import compute_expected_output
from tinyforest.toolchain.compilers import SIZE_FLAGS
from tinyforest.verification.vectors import VectorSet

type Files = dict[str, bytes]  # by path relative to the export

HARNESS_FILE = "tinyforest_harness.h"
PROFILE_FILE = "tinyforest_profile.h"
SKETCH_PATH = "src/main.cpp"
GENERIC_BOARD = Board(id="any", name="any board", core="avr")  # the templates do not read the core
DEFAULT_ROW_RATE, DEFAULT_SAMPLE_RATE = 10, 100  # Hz, for the sketch when the log's rate is unknown

MAX_SELF_TEST_BYTES = 24_000  # an AVR compiler rejects an array of 32 KB, even an unused one
MAX_OPTIONAL_CASE_BYTES = 256
MAX_PUSH_COUNT = 100_000


@dataclass(frozen=True)
class SelfTestCase:
    rows: Rows
    push_count: int  # a stateful detector cycles through the rows
    raw: int
    anomaly: bool


def select_self_test_cases(integer_model: IntegerModel, vectors: VectorSet) -> list[SelfTestCase]:
    """Pick the lowest-scoring of `vectors`, the highest valid one if it is small, and an invalid input."""
    input_ranges, expected = integer_model.schema.input_ranges, vectors.expected
    window = integer_model.schema.pipeline.settings.window_length
    invalid_row = input_ranges.number_type.cast(np.full((1, len(input_ranges.names)), -np.inf))
    is_valid = expected.raw < INVALID_SCORE
    ends = expected.row_indices[is_valid][np.argsort(expected.raw[is_valid], kind="stable")] + 1
    candidates = (
        (ends[:1], MAX_SELF_TEST_BYTES - invalid_row.nbytes),
        (ends[1:][-1:], MAX_OPTIONAL_CASE_BYTES),
    )
    selected = [
        vectors.rows[end - window : end]
        for candidate_ends, max_bytes in candidates
        for end in candidate_ends
        if window * invalid_row.nbytes <= max_bytes
    ]
    return [_create_self_test_case(integer_model, rows) for rows in (*selected, invalid_row)]


def _create_self_test_case(integer_model: IntegerModel, rows: Rows) -> SelfTestCase:
    settings = integer_model.schema.pipeline.settings
    push_count, hop = settings.window_length, settings.hop_length
    if settings.steady:  # enough verdicts to pass the debounce
        push_count += min(settings.steady[0] - 1, MAX_PUSH_COUNT // hop) * hop
    output = compute_expected_output(integer_model, rows[np.arange(push_count) % len(rows)])
    return SelfTestCase(rows, push_count, int(output.raw[-1]), bool(output.anomaly[-1]))


def render_self_test_section(cases: list[SelfTestCase], library: LibraryContext) -> LibrarySection:
    """Render name_self_test(), which runs `cases` on the device."""
    rows = np.concatenate([case.rows for case in cases])
    source = library.render(
        "project/self_test.c.j2",
        interface=LibraryInterface.from_model(library.integer_model, library.name),
        cases=cases,
        first_rows=np.cumsum([0, *(len(case.rows) for case in cases)]),
        readings=rows.view(f"u{rows.itemsize}").ravel(),
    )
    return LibrarySection(library.render("project/self_test.h.j2"), source)


def render_project(
    library: LibraryContext,
    sources: Mapping[str, str],
    board: Board | None,
    example_row: Rows,
    rate: float | None,
) -> Files:
    """Return the project's files around `sources` (NAME.h and NAME.c, by file name).

    The sketch uses `example_row` as placeholder readings, and samples at `rate` Hz.
    """
    name, interface = library.name, LibraryInterface.from_model(library.integer_model, library.name)
    board = board or GENERIC_BOARD
    series = re.match(r"stm32f([124])", board.mcu or "")
    is_float = interface.type_name == "float"
    rate = rate or (DEFAULT_SAMPLE_RATE if interface.is_stateful else DEFAULT_ROW_RATE)
    sample_micros, extra_nanos = divmod(round(np.clip(1e9 / rate, 1000, 1000 * 2**31)), 1000)
    literals = map(_format_float_literal if is_float else str, example_row)
    variables = {
        "board": board,
        "interface": interface,
        "settings": library.integer_model.schema.pipeline.settings,
        "model_hash": library.model_hash,
        "environment": get_environment_name(board),
        "size_flags": SIZE_FLAGS,
        "stm32_series": series and series[1],
        "version": f"1.0.0+{library.model_hash}",
        "description": f"Anomaly detector, from model {library.model_hash}.",
        "setter": "set" if is_float else "set_int",
        "readings": list(zip(library.inputs, literals, strict=True)),
        "sample_micros": sample_micros,
        "extra_nanos": extra_nanos,
    }

    def render_file(template: str) -> bytes:
        return library.render(f"project/{template}.j2", **variables).encode()

    sketch, harness_main = render_file("sketch.cpp"), render_file("harness.cpp")
    harness_header = _read_firmware(f"harness/{HARNESS_FILE}")
    profile_harness = {PROFILE_FILE: _read_firmware(f"harness/{PROFILE_FILE}")} if interface.can_learn else {}
    arduino_library = {
        **{f"src/{file}": text.encode() for file, text in sources.items()},
        **{file: render_file(file) for file in ("library.properties", "library.json", "MISRA.md")},
        "examples/Detect/Detect.ino": sketch,
        "examples/Harness/Harness.ino": harness_main,
        f"examples/Harness/{HARNESS_FILE}": harness_header,
        **{f"examples/Harness/{file}": content for file, content in profile_harness.items()},
    }
    if interface.can_learn:
        arduino_library["examples/Learn/Learn.ino"] = render_file("learn_sketch.cpp")
    if interface.is_stateful:
        variables["queue_rows"] = estimate_queue_rows(library.integer_model, board, rate)
        arduino_library["examples/Sample/Sample.ino"] = render_file("timer_sketch.cpp")
    files = {f"lib/{name}/{path}": content for path, content in arduino_library.items()}
    files |= {f"{name}.zip": _create_zip(name, arduino_library)}
    files |= {file: render_file(file) for file in ("README.md", "CMakeLists.txt")}
    files["zephyr/module.yml"] = render_file("module.yml")
    files["zephyr/CMakeLists.txt"] = render_file("zephyr.cmake")
    if board.platform:
        files |= {"platformio.ini": render_file("platformio.ini"), ".gitignore": b".pio/\n"}
        files |= {
            SKETCH_PATH: sketch,
            "harness/main.cpp": harness_main,
            f"harness/{HARNESS_FILE}": harness_header,
            **{f"harness/{file}": content for file, content in profile_harness.items()},
        }
    if board.platform and series:
        for file in ("startup.c", "stm32.c", "stm32.h"):
            files[f"baremetal/{file}"] = _read_firmware(f"stm32/{file}")
        files["baremetal/main.c"] = render_file("baremetal.c")
        files["baremetal/stm32.ld"] = render_file("memory.ld") + b"\n" + _read_firmware("stm32/sections.ld")
    return files


def _format_float_literal(reading: np.float32) -> str:
    return f"{float(f'{reading:.6g}') if abs(reading) < 1e38 else 0.0}f"


def _read_firmware(path: str) -> bytes:
    return (FIRMWARE_DIRECTORY / path).read_text(encoding="utf-8").encode()  # text mode converts CRLF


def _create_zip(name: str, files: Files) -> bytes:
    """Uncompressed and without timestamps, so the same files give the same bytes everywhere."""
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as writer:
        for path, content in files.items():
            entry = zipfile.ZipInfo(f"{name}/{path}")
            entry.create_system, entry.external_attr = 3, 0o100644 << 16  # Unix, and a readable file
            writer.writestr(entry, content)
    return archive.getvalue()
