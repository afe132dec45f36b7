"""What a unit learns of its own baseline, the constants that it learns with, and the stored bytes."""

from typing import Any, Self

import numpy as np

from tinyforest.common.arrays import Ints
from tinyforest.common.checksum import CRC_BYTES, append_crc, has_valid_crc
from tinyforest.common.errors import TinyforestError
from tinyforest.common.records import Record, require

PROFILE_VERSION = 1
PROTOTYPE_COUNT = 4  # a learning step compares every pair of them, and must cost at most three scores
MAX_UINT16, MAX_ROW_COUNT, MAX_DRIFT = 0xFFFF, 0x7FFF, 127
INITIAL_GAIN = 20480  # scales the mean deviation of a training row's value to about 16
MAX_GAIN = 57344  # a step of 1/8 above it still fits 16 bits
MIN_THRESHOLD, MAX_THRESHOLD = 16384, 49143  # the scores of one such deviation, and below the farthest row's

# The constants of learning, which the C and training/learner.py share.
WARM_UP_COUNT = 16  # rows that only place the prototypes
REQUIRED_COUNT = 100  # rows of one state
MEAN_RESIDUAL, MAX_LEARNT_RESIDUAL = 16, 64  # the gains aim at the first, and clip an outlier at the second
MAX_SCORE_EXCESS = 6144  # over the mean score, for the threshold: 8 times the squared distance
ROWS_PER_TREE_ALARM = 50  # trees that alarm more often on the unit's healthy rows are switched off
DITHER_STEP = 40503  # 2^16 over the golden ratio: evenly spread rounding keeps running means unbiased
MAX_TRACKED_RESIDUAL = 2 * MEAN_RESIDUAL

_SCALAR_FIELDS = ("state_count", "uses_trees", "threshold")
_ARRAY_FIELDS = ("row_counts", "prototypes", "gains", "drifts")


class Profile(Record, frozen=True):
    """The content of name_profile_t. docs/format.md specifies its bytes, and how it scores a row."""

    state_count: int  # 0 until the first state is learnt
    uses_trees: int  # 0 once the trees have alarmed on this unit's healthy rows
    threshold: int
    row_counts: Ints  # per prototype
    prototypes: Ints  # prototypes x dimensions
    gains: Ints  # per dimension, Q0.16
    drifts: Ints  # per dimension, from tracking

    def __post_init__(self) -> None:
        size, shapes = self.gains.size, [getattr(self, name).shape for name in _ARRAY_FIELDS]
        expected = [(PROTOTYPE_COUNT,), (PROTOTYPE_COUNT, size), (size,), (size,)]
        require(shapes == expected, "the profile's arrays do not match")
        scalars = (
            (self.state_count, PROTOTYPE_COUNT),
            (self.uses_trees, 1),
            (self.threshold, MAX_UINT16 - 1),
        )
        arrays = (
            (self.row_counts, MAX_ROW_COUNT),
            (self.prototypes, MAX_UINT16),
            (self.gains, MAX_GAIN),
            (self.drifts + MAX_DRIFT, 2 * MAX_DRIFT),
        )
        is_valid = all(0 <= value <= limit for value, limit in scalars)
        is_valid &= all(values.min() >= 0 and values.max() <= limit for values, limit in arrays)
        require(is_valid, "a field of the profile is out of range")

    @classmethod
    def create_empty(cls, dimension_count: int, threshold: int) -> Self:
        """Return what name_profile_init sets. Learning only raises its `threshold`."""
        prototypes = np.zeros((PROTOTYPE_COUNT, dimension_count), np.int64)
        gains, drifts = np.full(dimension_count, INITIAL_GAIN), np.zeros(dimension_count, np.int64)
        return cls(0, 1, threshold, np.zeros(PROTOTYPE_COUNT, np.int64), prototypes, gains, drifts)

    def to_bytes(self, pipeline_hash: int, sequence: int = 0) -> bytes:
        """Return one storage slot. Of two slots, the newer has a `sequence` 1 higher, modulo 256."""
        slot = np.zeros((), get_slot_dtype(len(self.gains)))
        slot["version"], slot["pipeline_hash"], slot["sequence"] = PROFILE_VERSION, pipeline_hash, sequence
        slot["new_row_count"] = self.row_counts.any()
        for name in (*_SCALAR_FIELDS, *_ARRAY_FIELDS):
            slot[name] = getattr(self, name)
        return append_crc(slot.tobytes()[:-CRC_BYTES])

    @classmethod
    def from_bytes(cls, data: bytes, dimension_count: int, pipeline_hash: int) -> Self:
        """Read one slot, or the newer valid one of two consecutive slots, as name_profile_load does."""
        dtype = get_slot_dtype(dimension_count)
        if len(data) < dtype.itemsize:
            raise TinyforestError(
                f"this model's profile has {dtype.itemsize} bytes, got {len(data)}: check the file and model"
            )
        slots = np.frombuffer(data, dtype, min(len(data) // dtype.itemsize, 2))
        slots = slots[[has_valid_crc(slot.tobytes()) for slot in slots]]
        if not len(slots):
            raise TinyforestError("the profile fails its CRC: read it again, and give its firmware's model")
        matches = slots[(slots["version"] == PROFILE_VERSION) & (slots["pipeline_hash"] == pipeline_hash)]
        if not len(matches):
            raise TinyforestError(
                f"the profile has version {slots[0]['version']} and hash {slots[0]['pipeline_hash']:08x}, "
                f"expected {PROFILE_VERSION} and {pipeline_hash:08x}: give its firmware's model"
            )
        is_last_newer = (int(matches[-1]["sequence"]) - int(matches[0]["sequence"])) % 256 == 1
        slot = matches[-1 if is_last_newer else 0]
        scalars: dict[str, Any] = {name: int(slot[name]) for name in _SCALAR_FIELDS}
        try:
            return cls(**scalars, **{name: slot[name].astype(np.int64) for name in _ARRAY_FIELDS})
        except ValueError as error:
            raise TinyforestError(f"{error}: learn it again") from error


class LearningSettings(Record, frozen=True):
    """The constants that training fixes for `--learn-on-device`. Features are indices into the schema."""

    threshold_factor: int = 48  # Q4.4: mean deviations of the score, from its mean to the threshold
    min_threshold: int = MIN_THRESHOLD
    max_gain: int = MAX_GAIN
    healthy_leaf_sum: int = 0  # the trees add to the score only below this sum
    varying_features: tuple[int, ...] = ()  # each must change during learning, or its sensor is stuck
    quiet_limits: tuple[tuple[int, int], ...] = ()  # (feature, value): below all, the machine has stopped
    profile: Profile | None = None  # in a model that has learnt a unit

    def __post_init__(self) -> None:
        require(
            0 <= self.threshold_factor <= 0xFF
            and MIN_THRESHOLD <= self.min_threshold <= MAX_THRESHOLD
            and INITIAL_GAIN <= self.max_gain <= MAX_GAIN
            and 0 <= self.healthy_leaf_sum < 1 << 22
            and all(abs(limit) <= MAX_ROW_COUNT for _, limit in self.quiet_limits),
            "a learning setting is out of range",
        )


def get_slot_dtype(dimension_count: int) -> np.dtype:
    """Return the layout of name_profile_t with `dimension_count` dimensions."""
    fields = [
        ("version", "u1"),
        ("pipeline_hash", "<u4"),
        ("sequence", "u1"),
        ("state_count", "u1"),
        ("uses_trees", "u1"),
        ("threshold", "<u2"),
        ("row_counts", "<u2", (PROTOTYPE_COUNT,)),
        ("new_row_count", "<u2"),
        ("prototypes", "<u2", (PROTOTYPE_COUNT, dimension_count)),
        ("gains", "<u2", (dimension_count,)),
        ("drifts", "i1", (dimension_count,)),
        ("padding", "u1", (dimension_count % 2,)),
        ("crc", "<u4"),
    ]
    return np.dtype(fields)
