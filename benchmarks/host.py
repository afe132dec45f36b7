"""Single-threaded host speed, compared with scikit-learn, isotree, coniferest, tl2cgen and pandas.

python benchmarks/host.py [--data DIRECTORY] [train] [default] [score] [grow] [planes] [builds] [command]
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # before any library reads them
os.environ["PYTHONDONTWRITEBYTECODE"] = ""  # an installed package has its bytecode

import argparse
import pickle
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import IsolationForest

import tinyforest
from benchmarks.arguments import add_data_option
from tinyforest.forest.kinds import grow_forest
from tinyforest.forest.settings import ForestSettings
from tinyforest.inference.native import library
from tinyforest.inference.native.axis import AxisScorer

MIN_TOTAL_SECONDS, MIN_RUN_COUNT = 0.5, 3
PANDAS_SCRIPT = """
import pickle, sys, pandas
forest, rows = pickle.load(open(sys.argv[1], "rb")), pandas.read_csv(sys.argv[2])
score = -forest.score_samples(rows.to_numpy())
anomaly = (score > -forest.offset_).astype(int)
pandas.DataFrame({"score": score, "anomaly": anomaly}).to_csv(sys.stdout, index=False)
"""
# A child's peak memory starts from its parent's, so a small intermediate process measures it.
RUSAGE_SCRIPT = """
import resource, subprocess, sys
assert subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) in (0, 2)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
"""


def measure_seconds(call):
    """Return the minimum CPU time of several runs, in seconds."""
    times = []
    while len(times) < MIN_RUN_COUNT or sum(times) < MIN_TOTAL_SECONDS:
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def print_table(title, rows):
    print(f"\n{title}\n")
    for index, row in enumerate(rows):
        if not index:
            print("|", " | ".join(row), "|\n|" + " --- |" * len(row))
        print("|", " | ".join(map(str, row.values())), "|", flush=True)


def format_comparison(ours, peers):
    """Format the times in milliseconds, with each peer's ratio to tinyforest."""
    return {"tinyforest": f"{float(f'{1e3 * ours:.3g}'):g}"} | {
        name: f"{1e3 * elapsed:.4g} ({elapsed / ours:.1f}x)" for name, elapsed in peers.items()
    }


def create_peer_fitters(extension=0):
    """The same 100 trees of 256 rows and depth 8 from every tool."""
    import coniferest.isoforest
    import isotree

    iso = {"ntrees": 100, "sample_size": 256, "max_depth": 8, "missing_action": "fail", "nthreads": 1}
    return {
        "scikit-learn": lambda rows: IsolationForest(random_state=0).fit(rows),
        "isotree": lambda rows: isotree.IsolationForest(ndim=extension + 1, **iso).fit(rows),
        "coniferest": lambda rows: coniferest.isoforest.IsolationForest(n_jobs=1, random_seed=0).fit(rows),
    }


def compile_with_tl2cgen(forest, path):
    import tl2cgen
    import treelite

    tl2cgen.export_lib(treelite.sklearn.import_model(forest), "gcc", path, {"quantize": 1}, nthread=1)
    predictor = tl2cgen.Predictor(path, nthread=1)
    return lambda rows: predictor.predict(tl2cgen.DMatrix(rows))


def benchmark_training(data_sets, _):
    """train, in ms, beside a scikit-learn fit that also scores the rows to set its threshold"""
    for name, rows in data_sets.items():
        baseline = measure_seconds(partial(IsolationForest(contamination=0.01, random_state=0).fit, rows))
        times = {
            "default detector": measure_seconds(partial(tinyforest.train, rows)),
            "pure forest": measure_seconds(partial(tinyforest.train, rows, trees=100, select="none")),
        }
        yield {"rows": f"{name}, {_format_shape(rows)}", "scikit-learn": f"{1e3 * baseline:.0f}"} | {
            kind: f"{1e3 * seconds:.0f} ({baseline / seconds:.1f}x)" for kind, seconds in times.items()
        }


def benchmark_default(data_sets, _):
    """The default detector: Detector.score, in ms"""
    for name, rows in data_sets.items():
        detector = tinyforest.train(rows)
        term = detector.integer_model.distance
        baseline = measure_seconds(partial(IsolationForest(random_state=0).fit(rows).score_samples, rows))
        yield {
            "rows": f"{name}, {_format_shape(rows)}",
            "prototypes x dimensions": _format_shape(term.prototypes),
        } | format_comparison(measure_seconds(partial(detector.score, rows)), {"scikit-learn": baseline})


def benchmark_scoring(data_sets, directory):
    """Detector.score, in ms"""
    for name, rows in data_sets.items():
        fitted = {peer: fit(rows) for peer, fit in create_peer_fitters().items()}
        peers = {
            "scikit-learn": fitted["scikit-learn"].score_samples,
            "isotree": fitted["isotree"].predict,
            "coniferest": fitted["coniferest"].score_samples,
            "tl2cgen": compile_with_tl2cgen(fitted["scikit-learn"], directory / f"{name}.so"),
        }
        ours = tinyforest.train(rows, trees=100, select="none").score
        for subset in (rows, rows.astype(np.float64), rows[:100]):
            times = {peer: measure_seconds(partial(call, subset)) for peer, call in peers.items()}
            yield {"rows": f"{name}, {_format_shape(subset)}, {subset.dtype}"} | format_comparison(
                measure_seconds(partial(ours, subset)), times
            )


def benchmark_growth(data_sets, _):
    """Growing 100 trees, in ms"""
    for name, rows in data_sets.items():
        times = {peer: measure_seconds(partial(fit, rows)) for peer, fit in create_peer_fitters().items()}
        ours = measure_seconds(partial(grow_forest, rows, ForestSettings()))
        yield {"rows": f"{name}, {_format_shape(rows)}"} | format_comparison(ours, times)


def benchmark_hyperplanes(data_sets, _):
    """Detector.score with hyperplanes, in ms"""
    for name, all_rows in data_sets.items():
        rows, width = all_rows[: 2_000_000 // all_rows.shape[1]][:50_000], all_rows.shape[1]
        for kind, terms in [("extended", 1), ("extended", 2), ("extended", width), ("pairwise", width)]:
            extension = terms - 1 if kind == "extended" else None
            ours = tinyforest.train(rows, trees=100, select="none", kind=kind, extension=extension).score
            baseline = {
                "isotree": measure_seconds(
                    partial(create_peer_fitters(terms - 1)["isotree"](rows).predict, rows)
                )
            }
            case = {"rows": f"{name}, {_format_shape(rows)}", "kind": kind, "columns per split": terms}
            yield case | format_comparison(measure_seconds(partial(ours, rows)), baseline)


def benchmark_builds(data_sets, _):
    """The standard scorer alone, by build: million rows per second"""
    for name, all_rows in data_sets.items():
        integer_model = tinyforest.train(all_rows, trees=100, select="none").integer_model
        rows = integer_model.schema.ranges.number_type.cast(all_rows[:16_384])
        scorers = {"NumPy": integer_model} | {
            flags[0] if flags else "portable": AxisScorer(integer_model, library.build_library("axis", flags))
            for flags in library.list_supported_flags()
        }
        rates = {
            build: len(rows) / measure_seconds(partial(scorer.compute_raw_scores, rows))
            for build, scorer in scorers.items()
        }
        yield {"rows": name} | {build: f"{rate / 1e6:.2g}" for build, rate in rates.items()}


def benchmark_cli(data_sets, directory):
    """tinyforest score on a CSV file, start-up included: CPU seconds, peak MB"""
    log, model, pickled = (directory / name for name in ("log.csv", "model.json", "forest.pickle"))
    cases = [
        ("cover", 100),
        ("cover", 1_000_000),
        ("cover", 4_000_000),
        ("normal", 1_000_000),
        ("wide", 25_000),
    ]
    for name, count in cases:
        frame = pd.DataFrame(data_sets[name]).add_prefix("x")
        tinyforest.train(frame, trees=100, select="none").save(model)
        pickled.write_bytes(pickle.dumps(IsolationForest(random_state=0).fit(data_sets[name])))
        header, *lines = frame[:count].to_csv(index=False, float_format="%.6g").splitlines(keepends=True)
        log.write_text(header + "".join((lines * (count // len(lines) + 1))[:count]))
        ours, baseline = (
            _measure_process("-m", "tinyforest", "score", model, log),
            _measure_process("-c", PANDAS_SCRIPT, pickled, log),
        )
        yield {
            "rows": f"{name}, {count:,} x {frame.shape[1]}",
            "tinyforest": "{:.2f} s, {:.0f} MB".format(*ours),
            "pandas and scikit-learn": "{:.2f} s, {:.0f} MB".format(*baseline),
            "speed-up": f"{baseline[0] / ours[0]:.1f}x",
        }


def _measure_process(*arguments):
    command = [sys.executable, "-c", RUSAGE_SCRIPT, sys.executable, *arguments]
    return min(tuple(map(float, subprocess.check_output(command).split())) for _ in range(2))


def _format_shape(rows):
    return "{:,} x {}".format(*rows.shape)


BENCHMARKS = {
    "train": benchmark_training,
    "default": benchmark_default,
    "score": benchmark_scoring,
    "grow": benchmark_growth,
    "planes": benchmark_hyperplanes,
    "builds": benchmark_builds,
    "command": benchmark_cli,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "parts", nargs="*", default=list(BENCHMARKS), help=f"of {', '.join(BENCHMARKS)}; default: all"
    )
    add_data_option(parser)
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    data_sets = {
        "cover": np.load(arguments.data / "odds" / "cover.npz")["X"].astype(np.float32, order="C"),
        "normal": rng.standard_normal((200_000, 10), np.float32),
        "wide": rng.standard_normal((25_000, 400), np.float32),
    }
    with tempfile.TemporaryDirectory() as directory:
        for benchmark in map(BENCHMARKS.__getitem__, arguments.parts):
            print_table(benchmark.__doc__, benchmark(data_sets, Path(directory)))


if __name__ == "__main__":
    main()
