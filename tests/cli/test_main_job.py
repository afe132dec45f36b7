"""From a log to C that fits and is verified, as users run it."""

import json
import re
import runpy
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import tinyforest
from tests.support import (
    ENVIRONMENT,
    ROOT,
    get_cli_error,
    load_odds,
    read_tree,
    require_compiler,
    require_program,
    run_cli,
    write_csv,
)
from tinyforest.codegen.library import LibraryInterface
from tinyforest.toolchain.linker import measure_linked_size

MOTOR = ROOT / "examples" / "motor.csv"
JOB_ARGUMENTS = ("--label", "fault", "--board", "uno", "--flash", "2KB")


def test_export_summary_reports_size_quality_and_verification(tmp_path):
    require_program("cc", "gcc")
    text = run_cli("export", MOTOR, *JOB_ARGUMENTS, "-o", tmp_path / "motor").stdout
    for heading in ("Trees", "Flash .* of 2,048 B", "RAM", "False alarms", "Detection", "Next"):
        assert re.search(heading, text), text
    assert re.search(r"Verified +bit for bit .*: 6,000 of your rows and [1-9][\d,]* test vectors", text), text
    assert tinyforest.load(tmp_path / "motor" / "model.json").columns == (
        "volts",
        "amps",
        "rpm",
        "temperature",
        "vibration",
    )


def test_export_is_reproducible_across_thread_counts_and_saved_model(tmp_path):
    one, two = (ENVIRONMENT | dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], n) for n in "12")
    run_cli("export", MOTOR, *JOB_ARGUMENTS, "-o", tmp_path / "a" / "motor", env=one)
    run_cli("train", MOTOR, *JOB_ARGUMENTS, "-o", tmp_path / "m.json", env=two)
    run_cli("export", tmp_path / "m.json", "-o", tmp_path / "b" / "motor", env=two)
    assert read_tree(tmp_path / "a") == read_tree(tmp_path / "b")


@pytest.mark.parametrize("board", ["uno", "bluepill_f103c8"])
@pytest.mark.parametrize("name", ["shuttle", "mammography", "cover"])
def test_real_data_export_fits_budget_and_verifies_on_emulator(tmp_path, name, board):
    core = {"uno": "avr", "bluepill_f103c8": "cortex-m3"}[board]
    require_compiler(core)
    require_program("simavr", "simavr libsimavr-dev libelf-dev")
    rows, labels = load_odds(name)
    log, directory = (
        write_csv(tmp_path / "log.csv", rows[:40_000], labels=labels[:40_000]),
        tmp_path / "model",
    )
    run_cli("export", log, "--label", "fault", "--board", board, "--flash", "2KB", "-o", directory)
    interface = LibraryInterface.from_model(tinyforest.load(directory / "model.json").integer_model, "model")
    size = measure_linked_size(directory / "lib" / "model" / "src", interface, core)
    assert (size.flash <= 2048, size.static_ram) == (True, 0)
    subset = write_csv(tmp_path / "subset.csv", rows[:: len(rows) // 500])
    assert (
        json.loads(run_cli("verify", directory, "--on", "emulator", "--data", subset, "--json").stdout)[
            "data_rows"
        ]
        >= 500
    )


def test_insufficient_budget_error_reports_minimum(tmp_path):
    arguments = ("train", MOTOR, "--label", "fault", "--board", "uno", "-o", tmp_path / "m.json", "--flash")
    min_flash = int(get_cli_error(*arguments, 100).split()[-1])
    assert not list(tmp_path.iterdir())
    get_cli_error(*arguments, min_flash - 1)
    run_cli(*arguments, min_flash)


def test_summary_reports_implied_budget(tmp_path):
    text = run_cli("train", MOTOR, "--ignore", "fault", "--board", "uno", "-o", tmp_path / "m.json").stdout
    assert "of 2,048 B, the default limit for uno" in text


def test_export_preserves_model_hash(tmp_path):
    model, directory = tmp_path / "m.json", tmp_path / "out"
    tinyforest.train(MOTOR, ignore="fault", trees=20).save(model)
    run_cli("export", model, "--board", "uno", "-o", directory)
    assert tinyforest.load(directory / "model.json").hash == tinyforest.load(model).hash
    assert "select" in get_cli_error("export", model, "--board", "uno", "--flash", "2KB", "-o", directory)
    assert "--trees" in get_cli_error("export", model, "--trees", "5", "-o", directory)


def test_export_records_changed_input_type(tmp_path):
    rows = np.random.default_rng(0).integers(-300, 300, (500, 3))
    detector = tinyforest.train(rows, trees=10)
    detector.export(tmp_path / "out", input="float")
    exported = tinyforest.load(tmp_path / "out" / "model.json")
    assert exported.model.input_type == "float"
    assert np.array_equal(exported.raw(rows), detector.raw(rows))


def test_output_never_overwrites_log(tmp_path):
    (log := tmp_path / "log.csv").write_bytes(MOTOR.read_bytes())
    for arguments in (("train",), ("export",), ("export", "--format", "onnx")):
        get_cli_error(*arguments, log, "--label", "fault", "--select", "none", "-o", log)
    assert log.read_bytes() == MOTOR.read_bytes()


def test_example_log_matches_simulation():
    script, healthy = (
        runpy.run_path(ROOT / "examples" / "simulate_motor.py"),
        MOTOR.with_stem("motor_healthy"),
    )
    assert script["simulate_log"](np.random.default_rng(0)) == MOTOR.read_text().splitlines()
    assert script["simulate_healthy_log"](np.random.default_rng(1)) == healthy.read_text().splitlines()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_export_runs_from_installed_package(tmp_path, source):
    def run_module(*arguments, **options):
        subprocess.run(
            [sys.executable, "-m", *map(str, arguments)], check=True, capture_output=True, **options
        )

    if source == "git":
        require_program("git", "git")
        if not (ROOT / ".git").exists():
            pytest.skip("needs a git checkout")
        package = f"git+{ROOT.as_uri()}"
    else:
        run_module("build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
        assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(package).namelist()} == {
            "tinyforest"
        }
    run_module(
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        tmp_path / "site",
        package,
    )
    (work := tmp_path / "work é").mkdir()
    result = run_cli(
        "export",
        MOTOR,
        *JOB_ARGUMENTS,
        "-o",
        "motor",
        "--json",
        cwd=work,
        env=ENVIRONMENT | {"PYTHONPATH": str(tmp_path / "site")},
    )
    assert json.loads(result.stdout)["export"]["verification"]["data_rows"] == 6000
