"""Band edges, envelope bands and segment lengths, against brute force and hand-worked values."""

from itertools import combinations, pairwise

import numpy as np
import pytest
from scipy import signal

from tinyforest.features.bands import (
    choose_envelope,
    create_requested_band,
    has_spectral_peak,
    partition_spectrum,
    plan_bands,
    resample_spectrum,
)
from tinyforest.features.spectrum import Band
from tinyforest.features.window_request import list_segment_lengths


@pytest.mark.parametrize("seed", range(5))
def test_partition_matches_exhaustive_search(seed):
    powers = np.exp(np.random.default_rng(seed).normal(0, 3, 12))

    def compute_cost(edges):
        return sum((stop - start) * np.log(powers[start:stop].sum()) for start, stop in pairwise(edges))

    expected = min(([0, *inner, 12] for inner in combinations(range(1, 12), 3)), key=compute_cost)
    assert partition_spectrum(powers, 4).tolist() == expected


def test_flat_spectrum_gets_equal_bands_named_in_hertz():
    assert plan_bands(np.ones(8), 16, 2, 1600) == (Band("50-450Hz", 1, 4), Band("450-800Hz", 5, 8))
    assert plan_bands(np.ones(8), 16, 2, None)[1].name == "0.281-0.5fs"


def test_tone_gets_its_own_band():
    powers = np.ones(64)
    powers[20] = 1e4
    assert (20, 21) in pairwise(partition_spectrum(powers, 8).tolist())


def test_resampled_tone_keeps_its_frequency_and_power():
    assert resample_spectrum(3.0 * (np.arange(1, 65) == 40), 16) == pytest.approx(
        3 * (np.arange(1, 17) == 10)
    )


@pytest.mark.parametrize(
    ("low", "high", "bins"), [(95, 125, (10, 12)), (101, 102, (10, 10)), (0, 640, (1, 64))]
)
def test_requested_band_holds_the_bins_that_overlap_it(low, high, bins):
    band = create_requested_band(low, high, 128, 1280)
    assert (band.first_bin, band.last_bin) == bins


@pytest.mark.parametrize("segment_count", [4, 30, 500])
@pytest.mark.parametrize("seed", range(4))
def test_only_a_tone_counts_as_a_spectral_peak(segment_count, seed):
    noise = np.random.default_rng(seed).normal(size=256 * segment_count)
    signals = noise, noise.cumsum(), noise + 3 * np.sin(0.7 * np.arange(len(noise)))
    spectra = (signal.welch(each, window="cosine", nperseg=256, noverlap=0)[1][1:] for each in signals)
    assert [has_spectral_peak(powers, segment_count) for powers in spectra] == [False, False, True]


@pytest.mark.parametrize(("resonance", "tone"), [(0.1, 0.35), (0.35, 0.08)])
def test_envelope_passes_the_resonance_and_avoids_a_louder_tone(resonance, tone):
    frequencies = np.arange(1, 129) / 256
    powers = 1 + 30 / (1 + ((frequencies - resonance) / 0.03) ** 2)
    powers[round(256 * tone)] = 5000
    envelope = choose_envelope(powers)
    coefficients = [envelope.gain, 0, -envelope.gain], [2**14, envelope.a1, envelope.a2]
    passed, rejected = abs(signal.freqz(*coefficients, [resonance, tone], fs=1)[1])
    assert passed > 0.7
    assert rejected < 0.3


@pytest.mark.parametrize(
    ("window", "expected"),
    [(7, []), (100, [100, 50, 25, 14]), (300, [150, 100, 60, 30, 15]), (2048, [256, 128, 64, 32, 16, 8])],
)
def test_segment_lengths_divide_the_window(window, expected):
    assert list_segment_lengths(window)[: len(expected) or None] == expected
