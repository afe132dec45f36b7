"""The contents of the C that buffers segments and computes their features."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tinyforest.common.arrays import Bools, Ints
from tinyforest.features.envelope import get_settling_count
from tinyforest.features.fft import compute_bit_reversal, compute_half_taper
from tinyforest.features.segments import compute_reciprocal
from tinyforest.features.spectrum import ENVELOPE_STATISTICS, Band, Spectrum


def pack_mask_rows(mask: Bools) -> list[int]:
    """Each row of `mask` as an integer whose bit i is column i."""
    return [sum(1 << int(bit) for bit in np.flatnonzero(row)) for row in mask]


@dataclass(frozen=True)
class SpectrumLayout:
    """The part of `spectrum` that `feature_mask` (signals x the spectrum's features) selects."""

    spectrum: Spectrum
    feature_mask: Bools
    signal_names: tuple[str, ...]
    window_length: int

    @property
    def segment_length(self) -> int:
        return self.spectrum.segment_length

    @property
    def fft_length(self) -> int:
        return self.spectrum.fft_length

    @property
    def taper(self) -> str:
        return self.spectrum.taper

    @property
    def is_averaged(self) -> bool:
        """Whether a window has several segments, whose energies are summed."""
        return self.window_length >= 2 * self.segment_length

    @property
    def skipped_count(self) -> int:
        """The samples of a window before its first segment."""
        return self.window_length % self.segment_length

    @cached_property
    def is_buffered(self) -> Bools:
        """Per signal, whether it has a segment."""
        return np.asarray(self.feature_mask.any(axis=1))

    @property
    def signal_count(self) -> int:
        return int(self.is_buffered.sum())

    @property
    def has_unbuffered_signal(self) -> bool:
        return not self.is_buffered.all()

    @cached_property
    def statistic_names(self) -> list[str]:
        """The statistics that are computed for any signal."""
        is_used = self.feature_mask.any(axis=0)
        return [name for index, name in enumerate(self.spectrum.statistic_names) if is_used[index]]

    @cached_property
    def statistic_mask(self) -> Bools:
        """Signals x `statistic_names`."""
        return self.feature_mask[
            :, [self.spectrum.statistic_names.index(name) for name in self.statistic_names]
        ]

    @cached_property
    def band_mask(self) -> Bools:
        return self.feature_mask[:, len(self.spectrum.statistic_names) :]

    @cached_property
    def bands(self) -> list[tuple[str, Band]]:
        """The feature name and bins of each computed band."""
        selected = (
            (signal, self.spectrum.bands[signal][index]) for signal, index in np.argwhere(self.band_mask)
        )
        return [(f"{self.signal_names[signal]}.{band.name}", band) for signal, band in selected]

    @cached_property
    def envelope_bits(self) -> int:
        """The bits of a signal's `segment_mask` that need its envelope."""
        return sum(1 << bit for bit, name in enumerate(self.statistic_names) if name in ENVELOPE_STATISTICS)

    @property
    def envelope_count(self) -> int:
        """The number of signals whose envelope is measured."""
        return sum(bool(bits & self.envelope_bits) for bits in pack_mask_rows(self.statistic_mask))

    @property
    def has_envelope(self) -> bool:
        return bool(self.envelope_bits)

    @property
    def has_power(self) -> bool:
        return "power" in self.statistic_names or "kurtosis" in self.statistic_names

    @property
    def has_logarithms(self) -> bool:
        return self.has_power or self.has_envelope or bool(self.bands)

    @property
    def has_taper_table(self) -> bool:
        """Otherwise the window function is the table of sines."""
        return self.taper != "sine" or self.segment_length < self.fft_length

    @property
    def sines(self) -> Ints:
        return compute_half_taper(self.fft_length)

    @property
    def half_taper(self) -> Ints:
        return compute_half_taper(self.segment_length, self.spectrum.taper)

    @property
    def bit_reversal(self) -> Ints:
        return compute_bit_reversal(self.fft_length // 2)

    @property
    def reciprocal(self) -> int:
        return compute_reciprocal(self.segment_length)

    @property
    def settling_count(self) -> int:
        return get_settling_count(self.segment_length)

    @property
    def buffer_length(self) -> int:
        return self.fft_length if self.bands else self.segment_length

    @property
    def energy_fields(self) -> list[str]:
        """The sums that a segment keeps, besides those of the bands."""
        is_needed = {
            "squares": self.has_power,
            "fourth_powers": "kurtosis" in self.statistic_names,
            "level": self.has_envelope,
        }
        return [name for name in is_needed if is_needed[name]]

    @property
    def state_bytes(self) -> int:
        """Of the segments and band sums of one window, on a 32-bit core."""
        energy_bytes, peak_bytes = 4 if self.is_averaged else 2, 2 * ("impulsiveness" in self.statistic_names)
        segment_bytes = 6 + energy_bytes * len(self.energy_fields) + peak_bytes + 2 * self.buffer_length
        return self.signal_count * -(-segment_bytes // 4) * 4 + energy_bytes * len(self.bands)

    @property
    def table_bytes(self) -> int:
        if not self.bands:
            return 0
        taper_count = len(self.half_taper) * self.has_taper_table
        return 2 * (len(self.sines) + taper_count + len(self.bands)) + len(self.bit_reversal)

    @property
    def signal_columns(self) -> dict[str, tuple[str, list[int]]]:
        """The C type and values of each field that the spectrum adds to the table of signals."""
        columns = {}
        if self.has_envelope:
            for field, c_type in (("a1", "int16_t"), ("a2", "int16_t"), ("smoothing_shift", "uint8_t")):
                columns[field] = c_type, [getattr(envelope, field) for envelope in self.spectrum.envelopes]
        if self.statistic_names:
            columns["segment_mask"] = "uint8_t", pack_mask_rows(self.statistic_mask)
        if self.bands:
            columns["band_count"] = "uint8_t", self.band_mask.sum(axis=1).tolist()
        if self.has_unbuffered_signal:
            columns["is_buffered"] = "uint8_t", self.is_buffered.astype(int).tolist()
        return columns
