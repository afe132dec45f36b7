"""Builds the tables with which firmware/host/distance.c scores a model that has a distance term."""

from typing import Any

import numpy as np

from tinyforest.common.arrays import Ints, Rows
from tinyforest.inference.native.library import NativeLibrary, allocate_aligned, to_c_array
from tinyforest.quantization.alarm_limits import compute_valid_ranges
from tinyforest.quantization.integer_model import IntegerModel


class DistanceScorer:
    """`compute_raw_scores` returns the same values as that of `IntegerModel`.

    `trees` is any scorer with the model's `compute_sums`, or None if every leaf sum is 0.
    """

    library_name = "distance"

    def __init__(self, integer_model: IntegerModel, library: NativeLibrary, trees: Any) -> None:
        term, features = integer_model.distance, integer_model.computed_features
        assert term
        coding, ranges = term.coding, compute_valid_ranges(integer_model)
        prototypes = np.pad(term.prototypes, ((0, 0), (0, term.dimension_count % 2)))
        self._term = library.create_struct(
            "distance_term_t",
            feature_count=len(features),
            dimension_count=term.dimension_count,
            terms_per_dimension=term.term_weights.shape[1],
            prototype_count=len(term.prototypes),
            columns=to_c_array(features),
            min_value=ranges.low[features],
            max_value=ranges.high[features],
            scale=np.ldexp(1.0, coding.exponents[features]),
            center=to_c_array(coding.centers[features]),
            low=to_c_array(coding.low[features]),
            high=to_c_array(coding.high[features]),
            term_features=to_c_array(np.searchsorted(features, term.term_features)),
            term_weights=to_c_array(term.term_weights),
            prototypes=to_c_array(prototypes[:, ::2] & 0xFFFF | prototypes[:, 1::2] << 16),
            prototype_norms=to_c_array(np.vecdot(prototypes, prototypes)),
            gains=to_c_array(term.gains),
            offset=term.offset,
            tree_gain=term.tree_gain,
        )
        self._scratch_bytes = 4 * library.symbols.BLOCK_ROWS * (len(features) + term.dimension_count)
        self._library, self._type_name, self._trees = library, ranges.type_name, trees

    def compute_raw_scores(self, rows: Rows) -> Ints:
        library, scratch = self._library, allocate_aligned(self._scratch_bytes)
        scores = self._trees.compute_sums(rows) if self._trees else np.zeros(len(rows), np.int64)
        matrix = library.create_rows_struct(rows, self._type_name)
        library.symbols.score_distances(
            self._term, matrix, library.get_pointer(scratch), library.get_pointer(scores)
        )
        return scores
