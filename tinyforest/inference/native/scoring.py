"""Multithreaded scoring on the host: in C if there is a compiler, otherwise with the NumPy reference."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakKeyDictionary, proxy

import numpy as np

from tinyforest.common.arrays import Ints, Rows
from tinyforest.common.errors import TinyforestError
from tinyforest.inference.native.axis import AxisScorer
from tinyforest.inference.native.distance import DistanceScorer
from tinyforest.inference.native.hyperplane import HyperplaneScorer, PairwiseScorer
from tinyforest.inference.native.library import load_fastest_library
from tinyforest.quantization.axis import AxisIntegerModel
from tinyforest.quantization.hyperplane import HyperplaneIntegerModel
from tinyforest.quantization.integer_model import IntegerModel
from tinyforest.quantization.pairwise import PairwiseIntegerModel

SCORER_TYPES: dict[type[IntegerModel], Any] = {
    AxisIntegerModel: AxisScorer,
    HyperplaneIntegerModel: HyperplaneScorer,
    PairwiseIntegerModel: PairwiseScorer,
}
# A chunk is large enough to amortize its dispatch to a thread, and small enough for the CPU cache.
CHUNK_VALUES, MIN_CHUNK_ROWS, MAX_CHUNK_ROWS = 1 << 18, 1 << 9, 1 << 14

# A scorer holds a proxy of its model, or it would keep its own key alive.
_tree_scorers: WeakKeyDictionary[IntegerModel, Any] = WeakKeyDictionary()
_distance_scorers: WeakKeyDictionary[IntegerModel, DistanceScorer] = WeakKeyDictionary()


def compute_raw_scores(integer_model: IntegerModel, rows: Rows) -> Ints:
    """Return `integer_model.compute_raw_scores` of `rows` (n, features), cast from any numeric dtype."""
    ranges = integer_model.schema.ranges
    if rows.ndim != 2 or rows.shape[1] != len(ranges.names):
        raise TinyforestError(f"expected rows of {len(ranges.names)} features, got shape {rows.shape}")
    scorer = _get_scorer(integer_model)
    scores = np.empty(len(rows), np.int64)
    chunk_size = min(max(CHUNK_VALUES >> rows.shape[1].bit_length(), MIN_CHUNK_ROWS), MAX_CHUNK_ROWS)

    def score_chunk(start: int) -> None:
        chunk = slice(start, start + chunk_size)
        scores[chunk] = scorer.compute_raw_scores(ranges.number_type.cast(rows[chunk]))

    starts = range(0, len(rows), chunk_size)
    if len(starts) > 1 and (thread_count := get_thread_count()) > 1:
        with ThreadPoolExecutor(thread_count) as executor:
            list(executor.map(score_chunk, starts))
    else:
        list(map(score_chunk, starts))
    return scores


def compute_tree_values(integer_model: IntegerModel, rows: Rows) -> Rows:
    """Return `integer_model.compute_tree_values` of `rows` (n, features); in C for standard forests."""
    is_standard = isinstance(integer_model, AxisIntegerModel)
    scorer = _get_tree_scorer(integer_model) if is_standard else integer_model
    return scorer.compute_tree_values(integer_model.schema.ranges.number_type.cast(rows))


def get_thread_count() -> int:
    """Return OMP_NUM_THREADS, as in NumPy and Arrow, or else the number of CPUs available to this process."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return int(requested) if requested.isdecimal() else os.process_cpu_count() or 1


def _get_scorer(integer_model: IntegerModel) -> Any:
    if integer_model.profile:
        return integer_model
    if not integer_model.distance:
        return _get_tree_scorer(integer_model)
    if integer_model not in _distance_scorers:
        if not (library := load_fastest_library(DistanceScorer.library_name)):
            return integer_model
        trees = _get_tree_scorer(integer_model) if integer_model.max_sum else None
        _distance_scorers[integer_model] = DistanceScorer(integer_model, library, trees)
    return _distance_scorers[integer_model]


def _get_tree_scorer(integer_model: IntegerModel) -> Any:
    if integer_model not in _tree_scorers:
        scorer_type = SCORER_TYPES.get(type(integer_model))
        if not (library := scorer_type and load_fastest_library(scorer_type.library_name)):
            return proxy(integer_model)
        _tree_scorers[integer_model] = scorer_type(proxy(integer_model), library)
    return _tree_scorers[integer_model]
