"""The same scikit-learn trees through tinyforest, emlearn, m2cgen, micromlgen and tl2cgen, on four cores.

    python benchmarks/kernels.py [--data DIR] [--trees 10 100] [--sets ...] [--cores ...] [--tools ...]

Columns are scaled to fill int16. Flash is what the linker adds for one entry point; cycles are
means over rows of the set, exact on AVR and modelled elsewhere. The threshold lets 1% of rows alarm.
"""

import argparse
import sys
from dataclasses import dataclass

import kernels_peers
import numpy as np
from measurement import compile_object
from sklearn.ensemble import IsolationForest

import tinyforest
from benchmarks.arguments import add_data_option
from tinyforest.codegen.budget import LAYOUTS
from tinyforest.codegen.generator import render_library
from tinyforest.codegen.library import LibraryInterface
from tinyforest.toolchain.compilers import BuildError
from tinyforest.toolchain.emulator import run_on_emulator
from tinyforest.toolchain.linker import measure_linked_size

SETS = ("shuttle", "mammography", "satellite")
COMPARED_CORES = ("avr", "cortex-m0plus", "cortex-m4", "rv32")
ROW_COUNT = 200
MAX_UNO_TREE_COUNT = 20  # the peers' code for more needs an ATmega2560, so all tools use that
EMPTY_CALL_CYCLES = 20
NAN = float("nan")


@dataclass(frozen=True)
class Candidate:
    sources: dict[str, str]
    interface: LibraryInterface
    rows: np.ndarray
    flags: tuple[str, ...] = ()
    raw: np.ndarray | None = None  # the expected scores; None for a peer, which has no verdict either


def create_tinyforest_candidate(integer_model, layout, rows):
    sources = render_library(integer_model, "model", "0", layout)
    return Candidate(
        sources,
        LibraryInterface.from_model(integer_model, "model"),
        rows,
        raw=integer_model.compute_raw_scores(rows),
    )


def create_peer_candidate(peer, rows):
    column_count, type_name = rows.shape[1], peer.c_type.removesuffix("_t")
    if type_name == "uint8":  # the driver has no 8-bit type, so pack two values per int16
        rows, type_name = np.pad(rows.astype(np.uint8), ((0, 0), (0, column_count))).view(np.int16), "int16"
    return Candidate(
        peer.render_sources(column_count),
        LibraryInterface("model", type_name, column_count),
        rows,
        kernels_peers.FLAGS,
    )


def generate_candidates(path, tree_count, seed):
    values = np.load(path)["X"].astype(float)
    low, span = values.min(axis=0), np.ptp(values, axis=0).clip(1e-30)
    readings = np.rint((values - low) / span * 65535 - 32768).astype(np.int16)
    forest = IsolationForest(n_estimators=tree_count, random_state=seed).fit(readings)
    threshold = np.quantile(tinyforest.from_sklearn(forest, input="int16").score(readings), 0.99)
    integer_model = tinyforest.from_sklearn(forest, input="int16", threshold=f"{threshold:.5f}").integer_model
    rows = np.random.default_rng(0).permutation(readings)[:ROW_COUNT]
    for layout in LAYOUTS:
        yield f"tinyforest {layout}", create_tinyforest_candidate(integer_model, layout, rows)
    for name, peer in kernels_peers.generate_peers(forest).items():
        yield (
            name,
            create_peer_candidate(
                peer, kernels_peers.scale_to_uint8(rows) if peer.c_type == "uint8_t" else rows
            ),
        )


def measure_candidate(candidate, target_core, entry_points=("score",)):
    """Return the flash, static RAM and stack bytes, and the mean cycles of the score and of the verdict."""
    with compile_object(candidate.sources, target_core, candidate.flags) as (directory, objects):
        size = measure_linked_size(directory, candidate.interface, target_core, entry_points, flags=objects)
        run = run_on_emulator(directory, candidate.interface, target_core, candidate.rows, objects)
    if candidate.raw is None:
        assert run.cycles["score"].min() > EMPTY_CALL_CYCLES, "the peer's trees did not run"
    else:
        assert (run.outputs.raw == candidate.raw).all(), "the C differs from Python"
    verdict = NAN if candidate.raw is None else run.cycles["is_anomaly"].mean()
    return size.flash, size.static_ram, run.stack["score"], run.cycles["score"].mean(), verdict


def try_measure_candidate(candidate, target_core, entry_points=("score",)):
    """Return NaN if a peer does not link: avr-gcc 5.4 sometimes emits an out-of-range branch."""
    try:
        return measure_candidate(candidate, target_core, entry_points)
    except BuildError as error:
        if candidate.raw is not None or "relocation truncated" not in str(error):
            raise
        print(
            f"A peer's C does not link for {target_core}, so one set is left out of its figures.",
            file=sys.stderr,
        )
        return (NAN,) * 5


def print_table(tree_count, core, results):
    """`results` are by tool, then by set. The ratios are the mean and the worst over the sets."""
    print(f"\n{tree_count} trees, {core}")
    print(f"{'':28}{'flash':>8}{'RAM':>5}{'stack':>6}{'score':>8}{'verdict':>8}   times better than emlearn")
    baseline = np.array(results["emlearn"])[:, [0, 3, 3]]
    for tool, by_set in results.items():
        built = np.isfinite(by_set)[:, 0] & np.isfinite(baseline[:, 0])
        figures = np.array(by_set)[built]
        means, ratios = figures.mean(axis=0), baseline[built] / figures[:, [0, 3, 4]]
        cells = "".join(
            f"{mean:{column_count}.0f}" for mean, column_count in zip(means, (8, 5, 6, 8, 8), strict=True)
        )
        named = zip(("flash", "score", "verdict"), ratios.T, strict=True)
        better = [
            f"{name} {values.mean():.2f} ({values.min():.2f})" for name, values in named if values[0] > 0
        ]
        print(f"{tool:28}{cells.replace('nan', '  -')}   {', '.join(better)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_data_option(parser)
    parser.add_argument("--trees", type=int, nargs="+", default=(10, 100))
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--cores", nargs="+", default=COMPARED_CORES)
    parser.add_argument("--tools", nargs="+", help="name prefixes of the tools to measure besides emlearn")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    for tree_count in args.trees:
        candidate_sets = [
            dict(generate_candidates(args.data / "odds" / f"{name}.npz", tree_count, args.seed))
            for name in args.sets
        ]
        tools = [
            tool
            for tool in candidate_sets[0]
            if tool == "emlearn" or tool.startswith(tuple(args.tools or [""]))
        ]
        for core in args.cores:
            target_core = "avr-mega" if core == "avr" and tree_count > MAX_UNO_TREE_COUNT else core
            results = {
                tool: [try_measure_candidate(candidates[tool], target_core) for candidates in candidate_sets]
                for tool in tools
            }
            print_table(tree_count, target_core, results)


if __name__ == "__main__":
    main()
