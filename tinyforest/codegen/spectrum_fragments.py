"""Counts the code fragments of conditioned windows. Their models are in benchmarks/spectral_models.py."""

import math

from tinyforest.codegen.cost import Usage
from tinyforest.codegen.pipeline import PipelineLayout
from tinyforest.codegen.spectrum import SpectrumLayout

RESCALE_SHARE = 1 / 3  # of `segments.sample`, at most: all that a window pays if its segment does not end


def count_conditioning(usage: Usage, layout: PipelineLayout) -> None:
    """Add to `usage` what `layout` has besides its running sums. The slowest push also ends a segment."""
    signal_count = len(layout.pipeline.signal_names)
    if layout.floors:
        usage.add_fragment("windows.floors", 1, runs=len(layout.floors))
    if layout.conditioning and layout.accumulators:
        usage.add_fragment("saturation", 1, runs=layout.active_signal_count)
    if layout.has_highpass:
        usage.add_fragment("helper.highpass", runs=signal_count)
    if spectrum := layout.spectrum:
        _count_buffering(usage, layout, spectrum)
        # Overlapping windows end a segment together if a multiple of the hop is one of the segment's length.
        is_shared = spectrum.is_averaged and layout.window_count > 1
        period = spectrum.segment_length // math.gcd(
            spectrum.segment_length, layout.pipeline.settings.hop_length
        )
        _count_analysis(usage, spectrum, -(-layout.window_count // period) if is_shared else 1)
        usage.add_fragment("segments.spills", 1, frames=1)


def _count_buffering(usage: Usage, layout: PipelineLayout, spectrum: SpectrumLayout) -> None:
    type_name, signal_count = layout.pipeline.input_ranges.type_name, len(layout.pipeline.signal_names)
    if layout.is_unrolled:
        usage.add_fragment("segments.unrolled", 1, runs=1)
        usage.add_fragment(f"segments.unrolled.{type_name}", signal_count, runs=signal_count)
        usage.add_fragment("segments.unrolled.float_conversion", type_name == "float")
    else:
        usage.add_fragment("segments.with_sums" if layout.accumulators else "segments.looped", 1, runs=1)
    usage.add_fragment("segments.signal", runs=signal_count)
    usage.add_fragment("segments.loop", signal_count > 1)
    if (
        layout.scales_readings
        and not layout.accumulators
        and not (layout.is_unrolled and type_name == "float")
    ):
        usage.add_fragment(
            f"segments.scale.{'float' if type_name == 'float' else 'integer'}", 1, runs=signal_count
        )
    sample_count = spectrum.signal_count * spectrum.segment_length
    if layout.scales_readings:  # an AVR rescales a segment bit by bit
        usage.add_fragment("segments.long_rescale", runs=layout.window_count * sample_count)
    if layout.window_count > 1:
        usage.add_fragment("segments.sample", runs=RESCALE_SHARE * (layout.window_count - 1) * sample_count)
        usage.add_fragment("segments.overlapping", 1, runs=layout.window_count * spectrum.signal_count)
    is_skipping = not layout.is_always_buffering
    usage.add_fragment("segments.skip", is_skipping, runs=is_skipping * sample_count)
    usage.add_fragment("segments.unbuffered", spectrum.has_unbuffered_signal)
    if spectrum.is_averaged and spectrum.segment_length < spectrum.fft_length:
        usage.add_fragment("segments.division", 1, runs=layout.window_count * (signal_count + 1))


def _count_analysis(usage: Usage, spectrum: SpectrumLayout, window_count: int) -> None:
    """`window_count` windows end a segment in the same push."""
    names, length = spectrum.statistic_names, spectrum.segment_length
    segment_count = window_count * spectrum.signal_count
    usage.add_fragment("segments.sample", runs=segment_count * length)
    if spectrum.has_power:
        usage.add_fragment("segments.power", 1, runs=segment_count * length)
    if "kurtosis" in names:
        usage.add_fragment("segments.kurtosis", 1, runs=segment_count * length)
    envelope_count = window_count * spectrum.envelope_count
    usage.add_fragment("segments.envelope", spectrum.has_envelope, runs=envelope_count * length)
    if "impulsiveness" in names:
        usage.add_fragment("segments.impulsiveness", 1, runs=envelope_count * length)
    band_count = window_count * len(spectrum.bands)
    energy_count = band_count + segment_count * (len(spectrum.energy_fields) + ("impulsiveness" in names))
    usage.add_fragment("segments.log2", runs=energy_count)
    usage.add_fragment("segments.log2_function", spectrum.has_logarithms)
    if spectrum.is_averaged:
        usage.add_fragment("segments.averaging", 1, runs=energy_count)
        usage.add_fragment("segments.averaged_statistic", len(names))
    if spectrum.bands:
        transform_count = window_count * int(spectrum.band_mask.any(axis=1).sum())
        bin_count = sum(band.last_bin - band.first_bin + 1 for _, band in spectrum.bands)
        usage.add_fragment(f"fft.{spectrum.fft_length}", 1, runs=transform_count)
        usage.add_fragment("fft.bin", runs=window_count * bin_count)
        usage.add_fragment("fft.padding", length < spectrum.fft_length)
