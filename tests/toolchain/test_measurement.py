"""Cycles, stack and flash, against functions whose instruction counts are worked out from the manuals."""

import numpy as np
import pytest

from tests.codegen.support import run_on_host
from tests.support import require_compiler
from tinyforest.codegen.library import LibraryInterface
from tinyforest.common.boards import CORES
from tinyforest.toolchain import driver, emulator
from tinyforest.toolchain.compilers import BuildError
from tinyforest.toolchain.driver import CrashError, TooLargeError
from tinyforest.toolchain.emulator import run_on_emulator
from tinyforest.toolchain.linker import BUILD_FLAGS, measure_linked_size

EMULATED_CORES = [name for name, core in CORES.items() if core.compiler]
INTERFACE = LibraryInterface("m", "int16", 2)
ROWS = np.array([[3, 0], [1, 9], [10, 2]], np.int16)
HEADER = """
#include <stdbool.h>
#include <stdint.h>
#define M_N_INPUTS 2
typedef int16_t m_input_t;
typedef struct { uint16_t sum; uint8_t count; } m_state_t;
typedef struct { uint16_t score; bool anomaly; } m_result_t;
uint16_t m_score(const m_input_t *x);
bool m_is_anomaly(const m_input_t *x);
void m_init(m_state_t *state);
bool m_push(m_state_t *state, const m_input_t *x, m_result_t *out);
"""
VERDICT_SOURCE = "bool m_is_anomaly(const m_input_t *x) { return x[1] > 5; }"
PAIR_SUM_SOURCE = """
void m_init(m_state_t *state) { state->sum = state->count = 0; }
bool m_push(m_state_t *state, const m_input_t *x, m_result_t *out) {
    state->sum += x[0];
    if (++state->count < 2) return false;
    out->score = state->sum, out->anomaly = x[1] > 5;
    m_init(state);
    return true;
}"""

# Each counts x[0] down to zero.
AVR_LOOP = (
    "push r28; push r29; movw r28, r24; ld r24, Y; 1: dec r24; brne 1b; ldi r25, 0; pop r29; pop r28; ret"
)
THUMB_LOOP = ".syntax unified; push {r4, lr}; ldrh r0, [r0]; 1: subs r0, #1; bne 1b; pop {r4, pc}"
THUMB_SKIP = ".syntax unified; ldrh r0, [r0]; cmp r0, #3; ite eq; moveq r0, #0; movne r0, #0; bx lr"
RV32_LOOP = "addi sp, sp, -16; lh a0, 0(a0); 1: addi a0, a0, -1; bnez a0, 1b; addi sp, sp, 16; ret"


def write_library(directory, source):
    (directory / "m.h").write_text(HEADER)
    (directory / "m.c").write_text(f'#include "m.h"\n{source}\n{VERDICT_SOURCE}\n')
    return directory


def write_assembly_library(directory, core, instructions):
    require_compiler(core)
    text = instructions.replace("; ", r"\n")
    return write_library(
        directory, f'__attribute__((naked)) uint16_t m_score(const m_input_t *x) {{ __asm__("{text}"); }}'
    )


def run_on_target(directory, interface, target, rows):
    if target == "host":
        return run_on_host(directory, interface, rows)
    require_compiler(target)
    return run_on_emulator(directory, interface, target, rows).outputs


@pytest.mark.parametrize(
    ("core", "code", "base_cycles", "iteration_cycles", "instructions", "stack"),
    [
        ("avr", AVR_LOOP, 15, 3, 8, 4),
        ("avr-tiny", AVR_LOOP, 15, 3, 8, 4),
        ("avr-mega", AVR_LOOP, 16, 3, 8, 5),  # its return address has three bytes
        ("cortex-m0plus", THUMB_LOOP, 9, 3, 3, 8),
        ("cortex-m0", THUMB_LOOP, 9, 4, 3, 8),  # the last branch is not taken, and the return is
        ("cortex-m3", THUMB_LOOP, 8, 4, 3, 8),
        ("cortex-m4", THUMB_LOOP, 8, 4, 3, 8),
        ("rv32", RV32_LOOP, 5, 4, 4, 16),
    ],
)
def test_loop_measurements_match_manual_count(
    tmp_path, core, code, base_cycles, iteration_cycles, instructions, stack
):
    run = run_on_emulator(write_assembly_library(tmp_path, core, code), INTERFACE, core, ROWS)
    assert run.cycles["score"].tolist() == (base_cycles + iteration_cycles * ROWS[:, 0]).tolist()
    assert run.instructions["score"].tolist() == (instructions + 2 * ROWS[:, 0]).tolist()
    assert run.stack["score"] == stack


def test_instructions_skipped_by_it_block_are_counted(tmp_path):
    run = run_on_emulator(
        write_assembly_library(tmp_path, "cortex-m4", THUMB_SKIP), INTERFACE, "cortex-m4", ROWS
    )
    assert run.instructions["score"].tolist() == [6, 6, 6]
    assert run.cycles["score"].tolist() == [9, 9, 9]


@pytest.mark.parametrize("core", ["avr", "cortex-m0", "rv32"])
def test_unwritten_stack_frame_is_counted(tmp_path, core):
    require_compiler(core)
    write_library(
        tmp_path, "uint16_t m_score(const m_input_t *x) { volatile char big[300]; return big[299] = x[0]; }"
    )
    assert 300 <= run_on_emulator(tmp_path, INTERFACE, core, ROWS).stack["score"] <= 320


@pytest.mark.parametrize("target", ["host", *EMULATED_CORES])
def test_window_output_is_on_its_last_row(tmp_path, target):
    (directory := tmp_path / "a café").mkdir()
    rows = np.array([[1, 0], [2, 9], [3, 9], [4, 0], [5, 0]])
    output = run_on_target(
        write_library(directory, PAIR_SUM_SOURCE), LibraryInterface("m", "int16", 2, True), target, rows
    )
    assert (output.row_indices.tolist(), output.raw.tolist(), output.anomaly.tolist()) == (
        [1, 3],
        [3, 7],
        [True, False],
    )


@pytest.mark.parametrize("target", ["host", "avr", "cortex-m3"])
@pytest.mark.parametrize("fault", ["for (;;) {}", "((void (*)(void))(uintptr_t)-2)();"])
def test_hang_or_crash_reports_row_number(tmp_path, monkeypatch, target, fault):
    monkeypatch.setattr(driver, "STALL_TIMEOUT", 0.5)
    monkeypatch.setattr(emulator, "MAX_INSTRUCTIONS_PER_ROW", 100_000)
    write_library(tmp_path, f"uint16_t m_score(const m_input_t *x) {{ if (x[0] == 1) {fault} return 0; }}")
    with pytest.raises(CrashError, match="row 2"):
        run_on_target(tmp_path, INTERFACE, target, ROWS)


def test_header_with_wrong_input_size_fails_to_build(tmp_path):
    write_library(tmp_path, "uint16_t m_score(const m_input_t *x) { return 0; }")
    with pytest.raises(BuildError, match="header_inputs_must_match_model"):
        run_on_host(tmp_path, LibraryInterface("m", "int32", 2), ROWS)


@pytest.mark.parametrize(
    "source",
    [
        "const __flash char big[9000] = {1}; uint16_t m_score(const m_input_t *x) { return big[x[0]]; }",
        "uint16_t m_score(const m_input_t *x) { volatile char big[520]; return big[x[0]]; }",
    ],
)
def test_oversized_image_raises_too_large_error(tmp_path, source):
    require_compiler("avr-tiny")
    with pytest.raises(TooLargeError, match="attiny85"):
        run_on_emulator(write_library(tmp_path, source), INTERFACE, "avr-tiny", ROWS)


@pytest.mark.parametrize("core", ["avr", "cortex-m0", "rv32"])
@pytest.mark.parametrize("build", BUILD_FLAGS)
def test_linked_size_counts_table_only_when_referenced(tmp_path, core, build):
    require_compiler(core)
    write_library(
        tmp_path, "char table[1000] = {1, 2}; uint16_t m_score(const m_input_t *x) { return table[x[0]]++; }"
    )
    both, verdict = (
        measure_linked_size(tmp_path, INTERFACE, core, entry_points, build)
        for entry_points in (None, ["is_anomaly"])
    )
    assert (both.static_ram, verdict.static_ram) == (1000, 0)
    assert 0 < verdict.flash < 50 and 1000 < both.flash - verdict.flash < 1100
