"""Measures a model's flash with the linker, and its stack and cycles on an emulator."""

import hashlib
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from os import process_cpu_count
from pathlib import Path

import numpy as np

from tinyforest.codegen.cost import MEASURED_CORES
from tinyforest.codegen.generator import render_library
from tinyforest.codegen.layouts import create_layout
from tinyforest.codegen.library import LibraryInterface
from tinyforest.common.boards import CORES
from tinyforest.common.files import write_atomically
from tinyforest.toolchain.compilers import cross_compile, find_cross_tool, run_tool
from tinyforest.toolchain.driver import TooLargeError
from tinyforest.toolchain.emulator import Emulator, run_on_emulator
from tinyforest.toolchain.linker import measure_linked_size
from tinyforest.verification.profile_vectors import PROFILE_FUNCTION, create_vector_script
from tinyforest.verification.vectors import create_input_vectors

CACHE_DIRECTORY = Path(tempfile.gettempdir(), "tinyforest-measurements")
MAX_EMULATED_STEPS = 10_000  # range checks and comparisons, over all the rows of one run


@contextmanager
def compile_object(sources, core, flags=()):
    """Yields a directory with model.c empty and its text in whole.c, and the objects to link instead."""
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        for name, text in (sources | {"whole.c": sources["model.c"], "model.c": ""}).items():
            (directory / name).write_text(text, encoding="utf-8")
        (directory / "whole.o").write_bytes(cross_compile(core, [directory / "whole.c", *flags]))
        yield directory, [directory / "whole.o"]


def create_timing_rows(integer_model):
    """Input rows that reach the slowest paths: (row_count, input_count)."""
    rng, ranges, pipeline = np.random.default_rng(0), integer_model.ranges, integer_model.schema.pipeline
    if not pipeline.is_identity:  # the slowest vectors come last
        rows = create_input_vectors(integer_model)[-max(100, 4 * pipeline.settings.window_length) :]
        if not pipeline.windowing or pipeline.input_ranges.type_name != "float":
            return rows
        # Small floats take the longest shift, so they must also fill the push that ends a window.
        length = pipeline.settings.window_length + pipeline.settings.hop_length
        return np.vstack([rows, np.tile(pipeline.input_ranges.low.astype(rows.dtype), (length, 1))])
    if term := integer_model.distance:  # every feature near its center, near 0, or out of range
        magnitudes = 2.0 ** np.arange(-1, 15)[:, None] * np.ones(len(ranges.names))
        codes = np.vstack(
            [magnitudes, -magnitudes, -term.coding.centers - 1, term.coding.low, term.coding.high]
        )
        vectors = rng.permutation(create_input_vectors(integer_model))[:40]
        values = term.coding.decode(codes).clip(ranges.low, ranges.high)
        rows = np.vstack([ranges.number_type.cast(values), vectors])
    elif (
        box := integer_model.forest.box
    ):  # tiny floats take the longest shift, and rows outside the box decay
        tiny = 2.0 ** -np.arange(18, 26)[:, None] * box.span
        below, around = (box.low + box.span * rng.uniform(-1, top, (12, len(box.low))) for top in (-0.1, 2))
        rows = np.vstack([tiny, -tiny, below, around]).clip(ranges.low, ranges.high)
    else:
        step_count = len(ranges.names) + create_layout(integer_model, "size").trees.max_comparison_count
        rows = rng.permutation(create_input_vectors(integer_model))[: 8 + MAX_EMULATED_STEPS // step_count]
    return np.vstack([ranges.number_type.cast(each) for each in (rows, ranges.low[None], ranges.high[None])])


def prepare_measurement(integer_model, optimize):
    """The first three arguments of `measure_sources`."""
    sources = render_library(integer_model, "model", "0", optimize)
    return sources, LibraryInterface.from_model(integer_model, "model"), create_timing_rows(integer_model)


class ProfileInterface(LibraryInterface):
    """Makes an emulator time a learning step and a verdict, instead of the trained model's functions."""

    @property
    def entry_points(self):
        return "profile_learn", "profile_push" if self.is_stateful else "profile_is_anomaly"


def measure_profile(directory, interface, core, commands, flags=()):
    """Run the `commands` of a ProfileScript on `core`."""
    emulator = Emulator(directory, ProfileInterface(**vars(interface)), core, flags)
    return emulator.measure(PROFILE_FUNCTION, commands)


def measure_sources(sources, interface, rows, core, profile_commands=None):
    """Flash and stack in bytes, and cycles. Only flash is present if the chip is too small to run the C."""
    with compile_object(sources, core) as (directory, objects):
        flash = measure_linked_size(directory, interface, core, flags=objects).flash
        if CORES[core].family == "avr":  # Arduino and PlatformIO optimize at link time there
            whole = [directory / "whole.c"]
            flash = max(
                flash, measure_linked_size(directory, interface, core, build="arduino", flags=whole).flash
            )
        with suppress(TooLargeError):
            run = run_on_emulator(directory, interface, core, rows, objects)
            runs = [run]
            if profile_commands is not None:
                runs.append(measure_profile(directory, interface, core, profile_commands, objects))
            cycles = max(int(each.max()) for run in runs for each in run.cycles.values())
            return {"flash": flash, "stack": max(max(run.stack.values()) for run in runs), "cycles": cycles}
        return {"flash": flash}


@cache
def get_compiler_versions():
    return [
        run_tool([find_cross_tool(core), "--version"]) + str(CORES[core].flags) for core in MEASURED_CORES
    ]


def measure_model(integer_model, optimize):
    """`measure_sources` for every core, cached by the C, the rows and the compilers."""
    sources, interface, rows = prepare_measurement(integer_model, optimize)
    digest = hashlib.sha256(repr((sources, get_compiler_versions())).encode() + rows.tobytes())
    if not (path := CACHE_DIRECTORY / f"{digest.hexdigest()}.json").exists():
        commands = create_vector_script(integer_model, rows).to_arrays()[0] if interface.can_learn else None
        with ThreadPoolExecutor(process_cpu_count()) as pool:
            results = pool.map(
                partial(measure_sources, sources, interface, rows, profile_commands=commands), MEASURED_CORES
            )
        CACHE_DIRECTORY.mkdir(exist_ok=True)
        write_atomically(path, json.dumps(dict(zip(MEASURED_CORES, results, strict=True))).encode())
    return json.loads(path.read_text())
