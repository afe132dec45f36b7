"""What each window statistic measures, which decides whether and how a detector watches it."""

import numpy as np

from tinyforest.common.arrays import Bools, Ints
from tinyforest.features.bands import REQUESTED_BAND_PREFIX
from tinyforest.features.window_statistics import DEFAULT_BAND_COUNT, STATISTICS
from tinyforest.features.windowing import NO_FLOOR, Windowing

MIN_IMPACT_WINDOW = 256  # a shorter one holds too few impacts to repay the cycles of several envelopes
SPECTRUM_BAND, REQUESTED_BAND = "spectrum", "--band"  # stand for the statistic of a band
LEVEL_STATISTICS = frozenset({"mean", "min", "max", "crossings"})  # these change when a sensor is tilted
SHAPE_STATISTICS = frozenset({"kurtosis", "impulsiveness", "crest", "crossings", "slope", "min", "max"})
SPECTRAL_DETAIL = frozenset({SPECTRUM_BAND, "envelope", "impulsiveness", "kurtosis"})
_OCTAVES = tuple(name for name in STATISTICS if name.startswith("band"))
AMPLITUDE_STATISTICS = frozenset(
    {"rms", "p2p", "power", "envelope", SPECTRUM_BAND, REQUESTED_BAND, *_OCTAVES}
)

# In order of priority. The core covers the level and every frequency; the rest come if there is room.
CORE_GROUPS = (
    (REQUESTED_BAND,),
    ("mean",),
    ("power", "rms"),
    (SPECTRUM_BAND, *_OCTAVES[:DEFAULT_BAND_COUNT]),
)
OPTIONAL_GROUPS = (
    ("envelope", "impulsiveness"),
    ("kurtosis",),
    ("min", "max", "p2p"),
    ("crest",),
    ("slope",),
    ("crossings",),
    _OCTAVES[DEFAULT_BAND_COUNT:],
)


def match_statistics(windowing: Windowing, names: frozenset[str] | tuple[str, ...]) -> Bools:
    """Return, for each feature of `windowing`, whether its statistic is one of `names`."""
    statistics = list(windowing.statistic_names)
    if spectrum := windowing.spectrum:
        is_requested = (band.name.startswith(REQUESTED_BAND_PREFIX) for band in spectrum.bands[0])
        statistics += [
            *spectrum.statistic_names,
            *(REQUESTED_BAND if x else SPECTRUM_BAND for x in is_requested),
        ]
    return np.tile([statistic in names for statistic in statistics], len(windowing.exponents))


def group_features(windowing: Windowing, named: tuple[str, ...]) -> tuple[list[Ints], list[Ints]]:
    """Return the feature indices of each core group and each optional group of `windowing`.

    The statistics `named` by --window-features all belong to the core. No group holds the level of an
    oscillating signal, the bands of a slow one, a stuck check, or an amplitude that can fall while the
    others have floors.
    """
    is_ignored = match_statistics(windowing, LEVEL_STATISTICS)
    signals = np.arange(len(is_ignored)) // (len(is_ignored) // len(windowing.exponents))
    is_ignored &= np.isin(signals, windowing.oscillating_signals)
    is_ignored |= match_statistics(windowing, SPECTRAL_DETAIL) & np.isin(signals, windowing.slow_signals)
    if windowing.floors is not None:
        is_ignored |= match_statistics(windowing, AMPLITUDE_STATISTICS) & (windowing.floors == NO_FLOOR)
    core, optional = (
        [np.flatnonzero(match_statistics(windowing, names) & ~is_ignored) for names in groups]
        for groups in (CORE_GROUPS, OPTIONAL_GROUPS)
    )
    if named:
        return core + optional, []
    is_costly = windowing.spectrum and len(windowing.exponents) > 1 and windowing.length < MIN_IMPACT_WINDOW
    return core, [] if is_costly else optional
