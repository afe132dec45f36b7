"""The contents of an export, its size check, and what a repeated export may change."""

import errno
import itertools
import os
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest

import tinyforest
from tests.export.detectors import (
    generate_readings,
    replace_text,
    train_detector,
    train_windowed_detector,
)
from tests.support import get_cli_error, read_tree, require_compiler
from tinyforest import TinyforestError
from tinyforest.export import exporter
from tinyforest.toolchain import compilers
from tinyforest.verification.manifest import MANIFEST_FILE, MismatchError
from tinyforest.verification.verify import verify_export

FIRST, SECOND = train_detector(board="uno"), train_detector(board="uno", seed=1)


@pytest.fixture
def skip_compilation(monkeypatch):
    """Skips compiling, where only the files matter."""
    monkeypatch.setattr(exporter, "find_host_compiler", lambda: None)
    monkeypatch.setattr(exporter, "measure_board_flash", lambda *_: 0)


@pytest.fixture
def directory(tmp_path, skip_compilation):
    return FIRST.export(tmp_path / "motor").folder


def test_export_bytes_do_not_depend_on_directory(directory, tmp_path):
    other_directory = FIRST.export(tmp_path / "mes données" / "a b" / "motor").folder
    assert read_tree(other_directory) == read_tree(directory)
    assert verify_export(other_directory).built_rows


def test_zip_matches_library_directory(directory, tmp_path):
    zipfile.ZipFile(directory / "motor.zip").extractall(tmp_path / "libraries")
    assert read_tree(tmp_path / "libraries") == read_tree(directory / "lib")


def test_exported_model_has_no_training_rows(directory):
    copy = tinyforest.load(directory / "model.json")
    assert (copy.hash, copy.category_model.reservoir) == (FIRST.hash, None)


def test_bare_core_export_has_no_platformio_project(tmp_path, skip_compilation):
    directory = FIRST.export(tmp_path / "motor", board="rv32").folder
    assert (directory / "lib/motor/src/motor.c").exists()
    assert not (directory / "platformio.ini").exists() and not (directory / "src").exists()


def test_rate_above_cycle_estimate_adds_note(tmp_path, skip_compilation):
    rows = np.random.default_rng(0).normal(size=(300, 3))
    for rate, has_note in ((100, False), (50_000, True)):
        export = tinyforest.train(rows, board="uno", rate=rate).export(tmp_path / "motor")
        assert any("320 cycles" in note and "score one row in" in note for note in export.notes) == has_note


def test_window_export_suggests_the_queue_and_keeps_a_fractional_period(tmp_path, skip_compilation):
    samples = np.random.default_rng(0).normal(size=(8192, 1))
    detector = tinyforest.train(samples, board="bluepill_f103c8", rate=16_000, window=64)
    (note,) = (note for note in detector.export(tmp_path / "mic").notes if "4,500 cycles" in note)
    assert "queue_write" in note and "--max-cycles" not in note
    sketch = (tmp_path / "mic/src/main.cpp").read_text()
    assert re.findall(r"SAMPLE_(?:MICROS|EXTRA_NANOS) = (\d+)", sketch) == ["62", "500"]


def test_export_without_compiler_reports_no_verification(tmp_path, skip_compilation):
    export = FIRST.export(tmp_path / "motor")
    assert export.verification is None and "[compiler]" in export.notes[0]


def test_reexport_matches_fresh_export(directory, tmp_path):
    FIRST.export(directory, board="bluepill_f103c8", name="old")
    SECOND.export(directory, name="motor")
    assert read_tree(directory) == read_tree(SECOND.export(tmp_path / "new", name="motor").folder)


def test_reexport_keeps_user_edits_and_files(directory):
    replace_text(directory / "src/main.cpp", "void setup() {", "void setup() { // mine")
    replace_text(directory / "platformio.ini", "[env]", "[env]\nupload_port = COM7")
    (directory / "lib/motor/notes.txt").write_text("mine")
    before = read_tree(directory)
    notes = SECOND.export(directory, board="leonardo").notes
    after = read_tree(directory)
    assert all(
        after[path] == before[path] for path in ("src/main.cpp", "platformio.ini", "lib/motor/notes.txt")
    )
    assert b"board = leonardo" in after["platformio.ini.new"]
    assert any("platformio.ini.new" in note for note in notes)
    assert verify_export(directory).model_hash == SECOND.hash
    SECOND.export(directory, board="leonardo")
    assert read_tree(directory) == after


def test_crlf_conversion_is_not_an_edit(directory):
    for path in (directory / "lib/motor/src").iterdir():
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    SECOND.export(directory)
    assert verify_export(directory).model_hash == SECOND.hash


def test_edited_source_blocks_export(directory):
    replace_text(source := directory / "lib/motor/src/motor.c", "#include", "/* mine */\n#include")
    before = read_tree(directory)
    with pytest.raises(TinyforestError, match=r"motor\.c was edited"):
        SECOND.export(directory)
    assert read_tree(directory) == before
    source.unlink()
    assert SECOND.export(directory).model_hash == SECOND.hash


def test_renamed_library_is_kept_while_included(directory):
    replace_text(directory / "src/main.cpp", "void setup() {", "void setup() { // mine")
    library = read_tree(directory / "lib/motor")
    assert any("Left lib/motor" in note for note in SECOND.export(directory, name="pump").notes)
    assert read_tree(directory / "lib/motor") == library
    assert FIRST.export(directory).name == "pump"


def test_export_into_existing_project_adds_only_missing_files(tmp_path, skip_compilation):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/app.cpp").write_text("void setup() {}")
    (tmp_path / "README.md").write_text("mine")
    FIRST.save(tmp_path / "model.json")
    before = read_tree(tmp_path)
    FIRST.export(tmp_path, name="motor")
    assert before.items() <= read_tree(tmp_path).items()
    assert not (tmp_path / "src/main.cpp").exists()
    assert verify_export(tmp_path).model_hash == FIRST.hash


def test_verification_failure_keeps_previous_export(tmp_path, monkeypatch):
    directory = FIRST.export(tmp_path / "motor").folder
    before, wrong_model = read_tree(directory), FIRST.integer_model
    render = exporter.render_library
    monkeypatch.setattr(
        exporter,
        "render_library",
        lambda _, *arguments, **options: render(wrong_model, *arguments, **options),
    )
    with pytest.raises(MismatchError):
        SECOND.export(directory)
    assert read_tree(directory) == before


@pytest.mark.parametrize(
    ("step", "failure", "raised"),
    [
        ((os, "fsync"), OSError(errno.ENOSPC, "No space left on device"), TinyforestError),
        ((Path, "replace"), PermissionError(errno.EACCES, "Permission denied"), TinyforestError),
        ((Path, "replace"), KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
@pytest.mark.parametrize("relative_path", ["motor", "new/nested"])
def test_write_failure_at_any_step_changes_nothing(
    directory, tmp_path, monkeypatch, step, failure, raised, relative_path
):
    before, original = read_tree(tmp_path), getattr(*step)
    for failing_call in itertools.count(0, 3):
        calls = itertools.count()

        def call_and_fail(*arguments, calls=calls, failing_call=failing_call):
            result = original(*arguments)
            if next(calls) == failing_call:
                raise failure
            return result

        monkeypatch.setattr(*step, call_and_fail)
        try:
            SECOND.export(tmp_path / relative_path, name="pump")
        except raised:
            assert read_tree(tmp_path) == before
        else:
            break
    assert failing_call > 10


def test_unwritable_directory_gives_one_line_error(tmp_path):
    FIRST.save(model := tmp_path / "model.json")
    assert "is a file" in get_cli_error("export", model, "-o", model)
    assert "cannot write" in get_cli_error("export", model, "-o", model / "motor")


@pytest.mark.parametrize("path", ["../precious", "/precious", "C:precious", "..\\\\precious"])
def test_manifest_path_outside_export_is_rejected(directory, path):
    replace_text(directory / MANIFEST_FILE, '"README.md"', f'"{path}"')
    with pytest.raises(TinyforestError, match="outside the export"):
        SECOND.export(directory)


def test_only_explicit_budget_or_board_limit_rejects_model(tmp_path):
    large = train_detector(trees=100, samples=256)
    assert large.export(tmp_path / "fits", board="megaatmega2560").model_hash == large.hash
    with pytest.raises(TinyforestError, match="attiny85 has 8,192"):
        large.export(tmp_path / "tiny", board="attiny85")
    with pytest.raises(TinyforestError, match="--flash allows 2,048"):
        large.export(tmp_path / "budget", board="megaatmega2560", flash="2KB")
    assert [path.name for path in tmp_path.iterdir()] == ["fits"]


@pytest.mark.parametrize(("board", "core"), [("uno", "avr"), ("cortex-m0", "cortex-m0")])
def test_flash_budget_applies_to_linked_size(tmp_path, board, core):
    require_compiler(core)
    export = FIRST.export(tmp_path / "motor", board=board)
    linked = export.linked_flash
    assert linked == verify_export(export.folder, on="emulator").linked_flash < export.cost.flash
    assert not any("estimated" in note for note in export.notes)
    assert FIRST.export(tmp_path / "exact", board=board, flash=linked).linked_flash == linked
    with pytest.raises(TinyforestError, match=rf"needs {linked:,} B of flash \(linked\)"):
        FIRST.export(tmp_path / "over", board=board, flash=linked - 1)
    assert not (tmp_path / "over").exists()


@pytest.mark.parametrize(
    ("options", "reason"), [({}, "--board"), ({"board": "esp32dev"}, "xtensa"), ({"board": "uno"}, "gcc-avr")]
)
def test_flash_budget_applies_to_estimate_without_cross_compiler(tmp_path, monkeypatch, options, reason):
    monkeypatch.setattr(compilers, "find_program", lambda *_: None)
    export = train_detector().export(tmp_path / "motor", **options)
    assert export.linked_flash is None
    assert any("estimated" in note and reason in note for note in export.notes)
    with pytest.raises(TinyforestError, match=r"B of flash \(estimated\)"):
        train_detector().export(tmp_path / "over", flash=export.cost.flash - 1, **options)


@pytest.mark.parametrize(("name", "train"), [("rows", train_detector), ("windows", train_windowed_detector)])
def test_format_1_export_verifies_and_can_be_overwritten(tmp_path, name, train):
    """The archive holds exports of the same two detectors, written by commit 7405b4b."""
    zipfile.ZipFile(Path(__file__).with_name("format1_exports.zip")).extractall(tmp_path)
    directory = tmp_path / name
    saved = tinyforest.load(directory / "model.json")
    assert verify_export(directory).model_hash == saved.hash
    assert verify_export(directory, model=saved.model).built_rows
    readings = generate_readings(saved.columns, name == "windows", seed=1)
    assert (train().raw(readings).tolist(), train().threshold) == (
        saved.raw(readings).tolist(),
        saved.threshold,
    )
    saved.export(directory)
    assert read_tree(directory) == read_tree(saved.export(tmp_path / "fresh" / name, name="motor").folder)
    assert verify_export(directory).model_hash == saved.hash
