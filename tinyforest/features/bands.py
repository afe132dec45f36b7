"""Chooses frequency bands from the mean spectrum of a healthy signal, and names them.

A spectrum here is the power of bins 1 to n of an FFT of 2n points. Frequencies are in cycles per sample.
"""

import math

import numpy as np

from tinyforest.common.arrays import Floats, Ints
from tinyforest.features.envelope import Envelope
from tinyforest.features.spectrum import Band

REQUESTED_BAND_PREFIX = "band"  # the names of the other bands start with a digit
MIN_PEAK_DECIBELS = 6
# A bin of one periodogram scatters by 5.6 dB, and the highest of 128 is about 5 deviations above the lowest.
NOISE_RANGE_DECIBELS = 5 * 5.6
ENVELOPE_LOW_EDGES = 2 ** np.arange(-4, -1.5, 0.5)  # of octaves; shaft harmonics dominate below these


def resample_spectrum(powers: Floats, bin_count: int) -> Floats:
    """Return the spectrum `powers` (bins,) on `bin_count` bins."""
    source, target = ((np.arange(count + 1) + 0.5) / count for count in (len(powers), bin_count))
    source[0] = min(source[0], target[0])  # finer bins below the first one get its density
    overlaps = np.minimum.outer(target[1:], source[1:]) - np.maximum.outer(target[:-1], source[:-1])
    return overlaps.clip(0) @ powers * len(powers)


def partition_spectrum(powers: Floats, band_count: int) -> Ints:
    """Return the `band_count` + 1 indices into `powers` (bins,) that bound consecutive bands.

    A change in one bin is masked by the power of its whole band, so this minimizes the sum, over the bins,
    of the logarithm of that power. A flat spectrum gets equal bands; a tone gets a narrow band of its own.
    """
    size = len(powers)
    sums = np.cumsum(np.triu(np.tile(powers, (size, 1))), axis=1)  # [first, last]
    widths = np.arange(1, size + 1) - np.arange(size)[:, None]
    costs = np.where(widths > 0, widths * np.log(np.where(widths > 0, sums, 1)), np.inf)
    best, first_bins = costs[0], []  # best[last]: the least cost of the bands so far, up to that bin
    for _ in range(band_count - 1):
        totals = np.append(np.inf, best[:-1])[:, None] + costs
        first_bins.append(totals.argmin(axis=0))
        best = totals.min(axis=0)
    edges = [size]
    for firsts in reversed(first_bins):
        edges.append(int(firsts[edges[-1] - 1]))
    return np.array([0, *reversed(edges)])


def has_spectral_peak(powers: Floats, segment_count: int) -> bool:
    """Whether `powers` (bins,), a mean over `segment_count` segments, has a tone or a resonance.

    The spectrum of a level with noise or drift only falls with frequency. Removing the mean lowers bin 1.
    """
    decibels = 10 * np.log10(powers[1:])
    rise = (decibels - np.minimum.accumulate(decibels)).max()
    return bool(rise > MIN_PEAK_DECIBELS + NOISE_RANGE_DECIBELS / math.sqrt(segment_count))


def choose_envelope(powers: Floats, rate: float | None = None) -> Envelope:
    """Return the envelope of the octave of `powers` (bins,) in which impacts would stand out most.

    Impacts excite the same resonances as the machine's broadband noise, and tones hide them. So an octave
    scores the density of its noise floor, times the floor's fraction of all the power that the filter passes.
    The envelope is named in hertz if `rate` is known.
    """
    radius = max(1, len(powers) // 16)
    neighbors = np.lib.stride_tricks.sliding_window_view(np.pad(powers, radius, "reflect"), 2 * radius + 1)
    floor = np.minimum(np.median(neighbors, axis=1), powers)
    tangents = np.tan(np.pi * np.arange(1, len(powers) + 1) / (2 * len(powers) + 1))
    low, high = (np.tan(np.pi * (factor * ENVELOPE_LOW_EDGES).clip(max=0.49))[:, None] for factor in (1, 2))
    gains = 1 / (1 + ((tangents**2 - low * high) / (tangents * (high - low))) ** 2)  # octaves x bins
    scores = (gains @ floor) ** 2 / (gains @ powers) / gains.sum(axis=1)
    edge = float(ENVELOPE_LOW_EDGES[scores.argmax()])
    return Envelope.design(edge, 2 * edge).replace(name=_format_range(edge, 2 * edge, rate) if rate else "")


def plan_bands(powers: Floats, fft_length: int, band_count: int, rate: float | None) -> tuple[Band, ...]:
    """Return `band_count` bands that cover an FFT of `fft_length` points, for the spectrum `powers` (bins,).

    They are named in hertz if `rate` is known, and otherwise in fractions of it.
    """
    edges = partition_spectrum(resample_spectrum(powers, fft_length // 2), band_count)
    frequencies = ((edges + 0.5) / fft_length).clip(max=0.5)
    return tuple(
        Band(
            _format_range(frequencies[i], frequencies[i + 1], rate),
            int(edges[i]) + 1,
            int(edges[i + 1]),
        )
        for i in range(band_count)
    )


def create_requested_band(low: float, high: float, fft_length: int, rate: float) -> Band:
    """Return the bins that overlap `low` to `high` Hz, in an FFT of `fft_length` points at `rate` Hz."""
    first, last = math.floor(low / rate * fft_length + 0.5), math.ceil(high / rate * fft_length - 0.5)
    return Band(f"{REQUESTED_BAND_PREFIX}{low:.12g}-{high:.12g}Hz", max(first, 1), max(last, 1))


def _format_range(low: float, high: float, rate: float | None) -> str:
    digits = (
        np.format_float_positional(each * (rate or 1), 3, fractional=False, trim="-") for each in (low, high)
    )
    return "-".join(digits) + ("Hz" if rate else "fs")
