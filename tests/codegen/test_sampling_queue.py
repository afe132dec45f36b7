"""The queue between an interrupt and the main loop: blocks, overruns, a writer thread, and its cost."""

import subprocess

import numpy as np
import pytest

from benchmarks.spectral_models import build_spectral_model
from tests.codegen.test_pipeline import STRICT_FLAGS
from tests.support import SANITIZER_FLAGS, require_compiler, require_program
from tinyforest.codegen.generator import render_library
from tinyforest.codegen.library import LibraryInterface
from tinyforest.codegen.sampling_queue import render_queue_section
from tinyforest.common.boards import CORES
from tinyforest.quantization.reference import compute_expected_features
from tinyforest.toolchain.linker import measure_linked_size

WINDOW, ROW_COUNT = 16, 4000

# Each argument is a block of that many rows to write, or 0 to drain the queue of 40 rows. With none, a thread
# writes every row, and waits while the queue is nearly full. Prints each result's features, or "overrun".
MAIN = """
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include "m.h"
enum { ROW_COUNT = 4000 };
static m_input_t rows[ROW_COUNT][M_N_INPUTS], buffer[41 * M_N_INPUTS];
static m_queue_t queue;
static m_state_t state;
static int result_count;

static void drain_queue(void) {
    m_result_t result;
    m_feature_t features[M_N_FEATURES];
    for (m_queue_status_t status; (status = m_queue_process(&queue, &state, &result)) != M_QUEUE_EMPTY;) {
        if (status == M_QUEUE_OVERRUN) {
            puts("overrun");
            continue;
        }
        __atomic_add_fetch(&result_count, 1, __ATOMIC_SEQ_CST);
        sched_yield(); /* lets the writer go on before the features are read */
        if (!m_features(&state, features)) exit(2);
        for (int i = 0; i < M_N_FEATURES; i++) printf("%d ", features[i]);
        puts("");
    }
}

static void *write_rows(void *unused) {
    for (int row = 0; row < ROW_COUNT; row++) {
        while (row - M_WINDOW * __atomic_load_n(&result_count, __ATOMIC_SEQ_CST) >= 40) sched_yield();
        if (m_queue_write(&queue, rows[row], 1) != M_QUEUE_OK) exit(3);
    }
    return unused;
}

int main(int argc, char **argv) {
    pthread_t writer;
    if (!fread(rows, sizeof rows, 1, stdin) || m_queue_init(&queue, buffer, 1) != M_QUEUE_BAD_SIZE) return 4;
    if (m_queue_write(&queue, rows[0], 1) != M_QUEUE_OVERRUN || m_queue_init(&queue, buffer, 41)) return 5;
    m_init(&state);
    for (int i = 1, row = 0; i < argc; row += atoi(argv[i++])) {
        if (!atoi(argv[i])) drain_queue();
        else if (m_queue_write(&queue, rows[row], atoi(argv[i])) != M_QUEUE_OK) puts("dropped");
    }
    if (argc > 1) return 0;
    pthread_create(&writer, NULL, write_rows, NULL);
    while (result_count < ROW_COUNT / M_WINDOW) drain_queue(), sched_yield();
    return pthread_join(writer, NULL);
}
"""


@pytest.fixture(scope="module")
def integer_model():
    return build_spectral_model("power", bands=2, columns=3, window=WINDOW)[0]


def write_library(integer_model, directory, sections=(render_queue_section,)):
    for name, text in render_library(integer_model, "m", "0", "size", sections).items():
        (directory / name).write_text(text, encoding="utf-8")


@pytest.fixture(scope="module")
def program(integer_model, tmp_path_factory):
    require_program("gcc", "gcc")
    write_library(integer_model, directory := tmp_path_factory.mktemp("queue"))
    (directory / "main.c").write_text(MAIN)
    flags = ["-O2", "-pthread", *SANITIZER_FLAGS]
    subprocess.run(["gcc", *flags, "main.c", "m.c", "-o", "main"], cwd=directory, check=True)
    return directory / "main"


@pytest.fixture(scope="module")
def rows():
    return np.random.default_rng(0).normal(5000, 300, (ROW_COUNT, 3)).astype(np.int16)


def run_blocks(program, rows, *block_lengths):
    command = [program, *map(str, block_lengths)]
    process = subprocess.run(command, input=rows.tobytes(), stdout=subprocess.PIPE, check=True, timeout=120)
    return [line.strip() for line in process.stdout.decode().splitlines()]


def format_features(integer_model, rows):
    return [" ".join(map(str, each)) for each in compute_expected_features(integer_model, rows).astype(int)]


def test_blocks_up_to_the_capacity_give_the_results_of_push(integer_model, program, rows):
    lines = run_blocks(program, rows, 1, 0, 40, 0, 7, 33, 0, 0, 19, 0)
    assert lines == format_features(integer_model, rows[:100])


def test_overrun_is_reported_after_earlier_rows_and_no_window_spans_it(integer_model, program, rows):
    lines = run_blocks(program, rows, 30, 11, 5, 0, 35, 0)
    before, after = (format_features(integer_model, part) for part in (rows[:40], rows[46:81]))
    assert lines == ["dropped", "dropped", *before, "overrun", *after]


def test_features_stay_correct_while_a_thread_writes(integer_model, program, rows):
    assert run_blocks(program, rows) == format_features(integer_model, rows)


@pytest.mark.parametrize("core", ["avr", "cortex-m0"])
def test_queue_compiles_without_warnings_and_costs_nothing_unless_called(integer_model, core, tmp_path):
    require_compiler(core)
    sizes = []
    for sections in ((), (render_queue_section,)):
        write_library(integer_model, tmp_path, sections)
        sizes.append(measure_linked_size(tmp_path, LibraryInterface.from_model(integer_model, "m"), core))
    assert sizes[0] == sizes[1]
    for language in (["-std=c99"], ["-xc++", "-std=c++11"]):
        command = [CORES[core].compiler, *CORES[core].flags, *language, *STRICT_FLAGS, "m.c"]
        subprocess.run(command, cwd=tmp_path, check=True)
