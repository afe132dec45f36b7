"""Every kind of export under gcc and clang, and on the cores that take another core's cost constants."""

import itertools

import pytest

from benchmarks.measurement import measure_sources, prepare_measurement
from tests.export.kinds import KINDS, build_kind, write_kind
from tests.firmware.boards import run_command
from tests.support import require_compiler, require_program
from tinyforest.codegen.budget import Budget
from tinyforest.common.boards import CORES
from tinyforest.quantization.reference import compute_expected_output
from tinyforest.toolchain.compilers import SIZE_FLAGS, UNLIMITED_MEMORY_FLAGS
from tinyforest.toolchain.driver import get_source_arguments
from tinyforest.toolchain.emulator import run_on_emulator
from tinyforest.toolchain.linker import ElfImage, measure_linked_size
from tinyforest.verification.vectors import create_input_vectors

CLANG_TARGETS = {
    "avr": ("--target=avr", "-Wno-avr-rtlib-linking-quirks"),
    "cortex-m0": ("--target=arm-none-eabi",),
}
LEVELS = ("-Os", "-O0", "-O1", "-O2", "-O3")


def rotate(*values):
    """Pair each kind with one of `values` in turn, to keep the test quick."""
    return list(zip(KINDS, itertools.cycle(values)))


@pytest.mark.parametrize("core", CLANG_TARGETS)
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(("kind", "level"), rotate(*LEVELS))
def test_all_functions_link_without_c_library(tmp_path, kind, level, compiler, core):
    require_compiler(core)
    require_program("clang", "clang")
    write_kind(kind, tmp_path)
    gcc = [CORES[core].compiler, *CORES[core].flags]
    command = gcc if compiler == "gcc" else ["clang", *CLANG_TARGETS[core], *CORES[core].flags]
    run_command(*command, level, "-std=c99", "-Wall", "-Wextra", "-Werror", "-c", "model.c", cwd=tmp_path)
    run_command(*gcc, "-nostdlib", "-Wl,--entry=0", *UNLIMITED_MEMORY_FLAGS, "model.o", "-lgcc", cwd=tmp_path)


@pytest.mark.parametrize("kind", KINDS)
def test_clang_builds_for_avr_without_optimization(tmp_path, kind):
    """clang 14 then has one pointer register, and fails on an expression that needs two."""
    require_program("clang", "clang")
    write_kind(kind, tmp_path)
    run_command("clang", *CLANG_TARGETS["avr"], *CORES["avr"].flags, "-O0", "-c", "model.c", cwd=tmp_path)


@pytest.mark.parametrize("kind", KINDS)
def test_clang_avr_code_matches_reference(tmp_path, kind):
    require_compiler("avr")
    require_program("clang", "clang")
    interface, (integer_model, _) = write_kind(kind, tmp_path), build_kind(kind)
    flags = (*CLANG_TARGETS["avr"], *CORES["avr"].flags, *SIZE_FLAGS)
    run_command("clang", *flags, "-c", "model.c", cwd=tmp_path)
    (tmp_path / "model.c").write_text("")
    rows = create_input_vectors(integer_model)[-300:]
    output = run_on_emulator(tmp_path, interface, "avr", rows, [tmp_path / "model.o"]).outputs
    assert output.raw.tolist() == compute_expected_output(integer_model, rows).raw.tolist()


@pytest.mark.parametrize(("kind", "core"), rotate("cortex-m0", "cortex-m7", "cortex-m33"))
def test_derived_core_stays_within_estimate(kind, core):
    require_compiler(core)
    integer_model, optimize = build_kind(kind)
    cost = Budget(core, optimize).estimate_cost(integer_model)
    for quantity, amount in measure_sources(*prepare_measurement(integer_model, optimize), core).items():
        assert amount <= getattr(cost, quantity), quantity


@pytest.mark.parametrize("kind", KINDS)
def test_xtensa_estimate_bounds_esp8266_code(tmp_path, kind):
    """The ESP32 has instructions for the library calls that remain unresolved here."""
    require_program("xtensa-lx106-elf-gcc", "gcc-xtensa-lx106")
    interface, (integer_model, optimize) = write_kind(kind, tmp_path), build_kind(kind)
    calls = (*interface.entry_points, *["profile"] * interface.can_learn)
    sources = [*get_source_arguments("size.c", tmp_path, interface), *(f"-DCALL_{c.upper()}" for c in calls)]
    flags = [*SIZE_FLAGS, "-ffreestanding", "-nostdlib", "-Wl,--gc-sections,--unresolved-symbols=ignore-all"]
    run_command("xtensa-lx106-elf-gcc", *flags, "-mlongcalls", "-Wl,--entry=main", *sources, cwd=tmp_path)
    linked = ElfImage.read(tmp_path / "a.out").flash
    assert linked <= Budget("xtensa", optimize).estimate_cost(integer_model).flash <= 1.6 * max(linked, 1500)


@pytest.mark.parametrize("core", ["avr", "cortex-m4"])
@pytest.mark.parametrize(
    ("kind", "level"), [*((kind, "-O0") for kind in KINDS), *(("distance", level) for level in LEVELS[2:])]
)
def test_arduino_build_stays_within_estimate(tmp_path, kind, level, core):
    require_compiler(core)
    interface, (integer_model, optimize) = write_kind(kind, tmp_path), build_kind(kind)
    linked = measure_linked_size(tmp_path, interface, core, build="arduino", flags=["-DARDUINO", level])
    assert linked.flash <= Budget(core, optimize).estimate_cost(integer_model).flash
