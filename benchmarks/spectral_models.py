"""Built models with conditioned signals and spectra, for calibration, benchmarks and tests."""

from functools import partial

import numpy as np

from benchmarks.random_models import create_full_topology, create_names
from tinyforest.features.envelope import Envelope
from tinyforest.features.pipeline import plan_pipeline
from tinyforest.features.ranges import ValidRanges
from tinyforest.features.schema import FeatureSchema
from tinyforest.features.settings import FeatureSettings
from tinyforest.features.spectrum import Band, Spectrum
from tinyforest.forest.forest import Forest
from tinyforest.forest.splits import AxisSplits
from tinyforest.quantization.quantize import quantize_forest


def build_spectral_model(
    statistics="",
    type_name="int16",
    *,
    sums="",
    bands=0,
    band_width=None,
    columns=1,
    window=64,
    segment=None,
    hop=None,
    taper="sine",
    highpass=None,
    formulas="",
    share=1,
    has_floors=False,
):
    """A pipeline with headroom over readings near 5,000, and a stump for about `share` of its features.

    Each signal has the running `sums`, the spectrum's `statistics`, and `bands` bands of `band_width` bins,
    which by default cover the spectrum. Returns (integer_model, optimize).
    """
    expressions = tuple(f"e{index}={text}" for index, text in enumerate(formulas.split()))
    settings = FeatureSettings(window, hop, expressions=expressions, highpass_cutoff=highpass)
    rows = np.linspace(np.full(columns, 4001), 6000, 1000)
    ranges = ValidRanges.from_bounds(create_names(columns), rows[0] - 2000, rows[-1] + 2000, type_name)
    pipeline, spectrum = plan_pipeline(settings, ranges.widen(2), rows), None
    if statistics or bands:
        segment, signal_count = segment or window, len(pipeline.signal_names)
        edges = np.linspace(0, 1 << (segment - 1).bit_length() - 1, bands + 1).astype(int).tolist()
        last_bins = [edge + band_width for edge in edges[:-1]] if band_width else edges[1:]
        band_row = tuple(Band(f"bins{i}", edges[i] + 1, last_bin) for i, last_bin in enumerate(last_bins))
        envelopes = tuple(Envelope.design(0.4 / (signal + 1), 0.45) for signal in range(signal_count))
        spectrum = Spectrum(segment, tuple(statistics.split()), (band_row,) * signal_count, envelopes, taper)
    pipeline = pipeline.with_spectrum(spectrum, tuple(sums.split()))
    if has_floors:
        floors = np.full(len(pipeline.feature_names), 30_000)
        pipeline = pipeline.replace(windowing=pipeline.windowing.replace(floors=floors))
    limits = np.full(len(pipeline.feature_names), 32_766)
    schema = FeatureSchema(
        ValidRanges.from_bounds(pipeline.feature_names, -limits, limits, "int16"), pipeline
    )
    used = np.random.default_rng(0).permutation(len(limits))[: max(round(share * len(limits)), 1)]
    return quantize_forest(_build_stumps(np.resize(used, len(used) + 1), len(limits)), schema, 30_000), "size"


def _build_stumps(features, feature_count):
    topology = create_full_topology(len(features), 1)
    node_features, nodes = np.zeros(topology.node_count, np.int64), np.arange(topology.node_count)
    node_features[topology.is_split] = features
    splits = AxisSplits(node_features, 300.0 + 1237 * nodes % 9000)
    return Forest("standard", feature_count, 10.0, 10, topology, splits, nodes % 7 / 2, 2 >> topology.depth)


spectral = partial(partial, build_spectral_model)
single = partial(spectral, window=32)
looped = partial(spectral, columns=4, window=16)
ALL_STATISTICS = "power kurtosis envelope impulsiveness flat"

# A model must compute some feature, so the first fragments include `flat`. `log2` includes a band's loop.
SPECTRUM_FRAGMENTS = {
    "saturation": [spectral(sums="min flat", columns=8, window=16)],
    "helper.highpass": [spectral(sums="min flat", columns=8, window=16, highpass=0.0123)],
    "windows.floors": [
        (
            spectral(sums="min flat", columns=8, window=16, has_floors=True),
            spectral(sums="min flat", columns=8, window=16),
        )
    ],
    "segments.sample": [(spectral("flat", window=length), single("flat")) for length in (64, 256)],
    "segments.long_rescale": [(spectral("flat", "float", window=256), single("flat", "float"))],
    "segments.signal": [(looped("flat", columns=8), looped("flat"))],
    "segments.unrolled.int16": [(single("flat", columns=3), single("flat", columns=2))],
    "segments.unrolled": [single("flat")],
    "segments.loop": [single("flat", columns=2)],
    "segments.unrolled.int32": [single("flat", "int32", columns=2)],
    "segments.unrolled.float": [(single("flat", "float", columns=3), single("flat", "float", columns=2))],
    "segments.unrolled.float_conversion": [single("flat", "float", columns=2)],
    "segments.looped": [looped("flat")],
    "segments.with_sums": [looped("flat", sums="min")],
    "segments.scale.float": [looped("flat", "float")],
    "segments.scale.integer": [looped("flat", highpass=0.01)],
    "segments.skip": [looped("flat", hop=20)],
    "segments.overlapping": [looped("flat", hop=6)],
    "segments.log2": [(single(bands=16), single(bands=8, band_width=2))],
    "segments.power": [(spectral("power envelope flat", window=256), spectral("envelope flat", window=256))],
    "segments.log2_function": [single("power flat")],
    "segments.kurtosis": [spectral("power kurtosis flat", window=256)],
    "segments.envelope": [spectral("envelope flat", window=256), single("envelope flat", columns=2)],
    "segments.impulsiveness": [spectral("envelope impulsiveness flat", window=256)],
    "segments.unbuffered": [looped("power flat", share=0.25)],
    "fft.bin": [(spectral(bands=1, window=256), spectral(bands=1, band_width=1, window=256))],
    **{
        f"fft.{length}": [spectral("flat", bands=2, window=length, columns=2)]
        for length in (8, 16, 32, 64, 128, 256)
    },
    "fft.padding": [single("flat", bands=2, window=20, columns=2)],
    "segments.averaging": [single(bands=16, window=64, segment=32, columns=2)],
    "segments.averaged_statistic": [single(ALL_STATISTICS, bands=2, window=64, segment=32, columns=2)],
    "segments.division": [single("flat", window=60, segment=20)],
    "segments.spills": [
        spectral("power kurtosis flat", "float", bands=16, window=256),
        spectral("power flat", bands=12, columns=3, window=128),
        spectral(ALL_STATISTICS, "float", bands=16, window=512, segment=256),
        spectral(ALL_STATISTICS, "float", bands=8, columns=3, window=128),
        spectral(ALL_STATISTICS, "float", sums="mean", bands=4, columns=2, window=70, segment=32, hop=35),
    ],
}
