"""The integer model of a forest with hyperplane splits, and the quantizer of its inputs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from tinyforest.common.arrays import Bools, Floats, Ints, Rows, to_dense_matrix
from tinyforest.forest.splits import INT8_WEIGHT_NORM, BoundingBox, HyperplaneSplits, gather_columns
from tinyforest.quantization.integer_model import IntegerModel

CODES_PER_SPAN = 1 << 14  # so a 16-bit code reaches two spans from the center of the bounding box
CODE_BIAS = 1 << 15
MAX_UNSIGNED_CODE = 2 * CODE_BIAS - 1
MAX_CODE_ERROR = 4  # the bound on a code's rounding error
MAX_FIXED = (1 << 31) - 1
GAIN_BITS = 15
OFFSET_UNIT = 256  # with int8 weights, an offset is an int16 multiple of this
WIDE_HEADROOM = 16  # times the box's max_magnitude: a box estimated from hyperplanes is too small
WIDE_WEIGHT_NORM = 1 << 24  # a dot product with 4,096 codes stays below 2^62

TESTS_PER_CHUNK = 1 << 20
# A matrix product evaluates TESTS_PER_TERM splits while a traversal adds one term, and half as many at
# FEATURES_PER_TEST features.
TESTS_PER_TERM, FEATURES_PER_TEST = 8, 32


@dataclass(frozen=True)
class InputQuantizer:
    """Maps each feature to an integer code, which is the same for a given value in every input type.

    The wide code is fixed = trunc(value * 2^exponent), saturated to int32. The 16-bit code is
    min(clip(fixed - origin, 0, 65535) * gain >> shift, 65535) - 32768.
    """

    wide: bool
    exponent: Ints
    origin: Ints
    gain: Ints
    shift: Ints
    zero_point: Floats  # the value whose code is 0
    step: Floats  # the change in value per code

    @classmethod
    def from_box(cls, box: BoundingBox) -> Self:
        if box.wide_weights:
            exponent = _compute_max_exponent(MAX_FIXED, WIDE_HEADROOM * box.max_magnitude)
            unused, step = np.zeros_like(exponent), np.ldexp(np.ones(len(exponent)), -exponent)
            return cls(True, exponent, unused, unused, unused, np.zeros(len(exponent)), step)
        center, radius = box.low + box.span / 2, box.span * CODE_BIAS / CODES_PER_SPAN
        exponent = np.minimum(
            _compute_max_exponent(CODES_PER_SPAN, box.span),
            _compute_max_exponent(MAX_FIXED, np.abs(center) + radius),
        )
        origin = np.rint(np.ldexp(center - radius, exponent)).clip(-MAX_FIXED, MAX_FIXED).astype(np.int64)
        ratio = np.ldexp(CODES_PER_SPAN * box.inverse_span, -exponent)
        shift = _compute_max_exponent(MAX_UNSIGNED_CODE, ratio).clip(0, GAIN_BITS)
        gain = np.rint(np.ldexp(ratio, shift)).clip(0, MAX_UNSIGNED_CODE).astype(np.int64)
        return cls(False, exponent, origin, gain, shift, center, box.span / CODES_PER_SPAN)

    def encode(self, rows: Rows) -> Ints:
        """Return the codes of `rows` (n, features)."""
        with np.errstate(invalid="ignore"):  # NaN fails the range check, so its code is irrelevant
            fixed = np.fmin(np.fmax(rows * 2.0**self.exponent, -MAX_FIXED), MAX_FIXED).astype(np.int64)
        if self.wide:
            return fixed
        unsigned = (fixed - self.origin).clip(0, MAX_UNSIGNED_CODE) * self.gain >> self.shift
        return np.minimum(unsigned, MAX_UNSIGNED_CODE) - CODE_BIAS


def _compute_max_exponent(limit: int, magnitudes: Floats) -> Ints:
    """The largest e in the int8 range for which magnitude * 2^e <= limit."""
    _, exponent = np.frexp(limit / np.maximum(magnitudes, 2.0**-127))
    return (exponent - 1).clip(-127, 127).astype(np.int64)


@dataclass(frozen=True)
class IntegerHyperplanes:
    """A row goes right when dot(codes[features], weights) >= offset."""

    features: Ints
    weights: Ints
    offset: Ints

    def goes_right(self, codes: Ints, nodes: Ints) -> Bools:
        """Test `codes` (n, features) at `nodes` (trees, n)."""
        total = np.zeros(nodes.shape, np.int64)
        for feature, weight in zip(self.features.T, self.weights.T, strict=True):
            total += gather_columns(codes, feature[nodes]) * weight[nodes]
        return total >= self.offset.take(nodes)


class HyperplaneIntegerModel(IntegerModel):
    @property
    def box(self) -> BoundingBox:
        assert self.forest.box
        return self.forest.box

    @cached_property
    def quantizer(self) -> InputQuantizer:
        return InputQuantizer.from_box(self.box)

    @property
    def is_empty(self) -> Bools:
        """The nodes without samples. Rounding must not send a training row to one."""
        return self.forest.sample_count == 0

    @cached_property
    def hyperplanes(self) -> IntegerHyperplanes:
        splits, quantizer, is_split = self.forest.splits, self.quantizer, self.forest.topology.is_split
        assert isinstance(splits, HyperplaneSplits)
        weights_per_code = splits.weights * quantizer.step[splits.features]
        if quantizer.wide:
            norms = np.linalg.norm(weights_per_code, axis=1)
            scale = is_split * WIDE_WEIGHT_NORM / np.where(norms > 0, norms, 1)
            max_weight, unit, max_offset = WIDE_WEIGHT_NORM, 1, 1 << 61
        else:  # this scale recovers exactly the int8 weights that were drawn
            scale = is_split.astype(np.float64) * INT8_WEIGHT_NORM * CODES_PER_SPAN
            max_weight, unit, max_offset = INT8_WEIGHT_NORM, OFFSET_UNIT, 32767
        weights = np.rint(weights_per_code * scale[:, None]).clip(-max_weight, max_weight).astype(np.int64)
        offset = (
            splits.offset - (splits.weights * quantizer.zero_point[splits.features]).sum(axis=1)
        ) * scale
        # Hyperplanes pass exactly through duplicate rows, so each is biased toward its empty leaf.
        offset += self._empty_leaf_side * (self._bound_rounding_error(splits.features, weights) + unit)
        offset = np.rint(offset / unit).clip(-max_offset, max_offset)
        return IntegerHyperplanes(splits.features, weights, offset.astype(np.int64) * unit)

    @property
    def _empty_leaf_side(self) -> Ints:
        """Per node, -1 if only the left child is an empty leaf, 1 if only the right, otherwise 0."""
        topology = self.forest.topology
        is_empty_leaf = (self.is_empty & ~topology.is_split).astype(np.int64)
        return is_empty_leaf[topology.left + topology.is_split] - is_empty_leaf[topology.left]

    def _bound_rounding_error(self, features: Ints, weights: Ints) -> Floats:
        """The maximum error of each dot product for a row in the bounding box."""
        error = MAX_CODE_ERROR * np.abs(weights).sum(axis=1).astype(np.float64)
        if not self.quantizer.wide:
            return error
        max_codes = self.box.max_magnitude / self.quantizer.step
        return error + max_codes[features].sum(axis=1) / 2  # wide weights are rounded too

    @cached_property
    def dense_weights(self) -> Ints:
        """The weights with shape (nodes, all features)."""
        return to_dense_matrix(self.hyperplanes.features, self.hyperplanes.weights, self.forest.feature_count)

    def find_leaves(self, rows: Rows) -> Ints:
        return self.find_leaves_from_codes(self.quantizer.encode(rows))

    def find_leaves_from_codes(self, codes: Ints) -> Ints:
        """Return the leaf indices, shape (trees, n), of `codes` (n, features)."""
        forest, hyperplanes = self.forest, self.hyperplanes
        term_count = forest.tree_count * forest.topology.depth.max() * hyperplanes.weights.shape[1]
        test_count = forest.split_count * (1 + forest.feature_count / FEATURES_PER_TEST)
        if self.quantizer.wide or test_count > TESTS_PER_TERM * term_count:
            return forest.topology.find_leaves(codes, hyperplanes.goes_right)
        return self._find_leaves_by_matrix_product(codes.astype(np.float64))

    @cached_property
    def _split_matrix(self) -> Floats:
        return self.dense_weights[self.forest.topology.is_split].T.astype(np.float64)

    def _find_leaves_by_matrix_product(self, codes: Floats) -> Ints:
        """Dot products of int8 weights and 16-bit codes are exact in float64, in any summation order."""
        topology = self.forest.topology
        offset = self.hyperplanes.offset[topology.is_split].astype(np.float64)
        split_index = np.maximum(np.cumsum(topology.is_split) - 1, 0)

        def goes_right(outcomes: Bools, nodes: Ints) -> Bools:
            return gather_columns(outcomes, split_index.take(nodes))

        chunks = np.array_split(codes, 1 + len(codes) * len(offset) // TESTS_PER_CHUNK)
        return np.hstack(
            [topology.find_leaves(chunk @ self._split_matrix >= offset, goes_right) for chunk in chunks]
        )
