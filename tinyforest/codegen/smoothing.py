"""The tables and state of the C that computes moving averages."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tinyforest.common.arrays import Ints
from tinyforest.features.moving_average import MAX_EXCURSION
from tinyforest.features.smoothing import MAX_SAMPLE, Smoothing

SCALE_BYTES = 5  # an offset and a shift


@dataclass(frozen=True)
class SmoothingLayout:
    """Every signal's sample is computed, but only the averages among `feature_indices`."""

    FLAG_BITS: ClassVar = {"averaged": 1, "slow": 2, "derived": 4}
    MAX_SAMPLE: ClassVar = MAX_SAMPLE
    MAX_EXCURSION: ClassVar = MAX_EXCURSION

    smoothing: Smoothing
    feature_indices: Ints
    derived_signals: list[int]

    @property
    def signal_count(self) -> int:
        return len(self.smoothing.offsets)

    @property
    def average_count(self) -> int:
        return len(self.feature_indices) - self.signal_count

    @property
    def has_flags(self) -> bool:
        return bool(self.average_count or self.derived_signals)

    @property
    def flags(self) -> Ints:
        """The sum of each signal's FLAG_BITS."""
        signals = np.arange(self.signal_count)
        is_averaged = np.isin(signals + self.signal_count, self.feature_indices)
        masks = [is_averaged, self.smoothing.is_slow, np.isin(signals, self.derived_signals)]
        return np.dot(list(self.FLAG_BITS.values()), masks)

    @property
    def table_bytes(self) -> int:
        return (SCALE_BYTES + self.has_flags) * self.signal_count

    @property
    def state_bytes(self) -> int:
        """The features, the averages' fractions and three flags."""
        return 2 * len(self.feature_indices) + self.average_count + 3
