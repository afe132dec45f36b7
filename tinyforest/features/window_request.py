"""The window features that the options ask for: --window-features, --band and --allow-quieter."""

import math
from functools import cached_property

from tinyforest.common.errors import TinyforestError
from tinyforest.common.limits import require_at_most
from tinyforest.common.records import Record
from tinyforest.features.spectrum import MAX_SEGMENT_LENGTH, MIN_SEGMENT_LENGTH
from tinyforest.features.window_statistics import STATISTICS, choose_statistics

SEGMENT_FEATURES = ("spectrum", "power", "kurtosis", "envelope", "impulsiveness")  # these need a buffer
MAX_REQUESTED_BANDS = 64
MIN_FFT_FILL = 17 / 32  # below this, an FFT of half the length loses few samples


def choose_running_sums(names: tuple[str, ...], length: int) -> tuple[str, ...]:
    """Validate `names` for a window of `length`; return its running sums, or the defaults if it has none."""
    for name in names:
        if name not in (*STATISTICS, *SEGMENT_FEATURES):
            choices = ", ".join((*STATISTICS, *SEGMENT_FEATURES))
            raise TinyforestError(f"{name!r} is not a window feature: choose from {choices}")
        if name in SEGMENT_FEATURES and length < MIN_SEGMENT_LENGTH:
            raise TinyforestError(f"{name} needs a longer window: give --window {MIN_SEGMENT_LENGTH} or more")
    return choose_statistics(tuple(name for name in names if name in STATISTICS), length)


def list_segment_lengths(window_length: int) -> list[int]:
    """Return a segment length for each FFT length, longest first, that leaves out little of the window."""
    lengths, fft_length = [], MAX_SEGMENT_LENGTH
    while fft_length >= MIN_SEGMENT_LENGTH:
        padded = window_length // math.ceil(window_length / fft_length)
        length = min(fft_length, padded, key=lambda each: window_length % each)
        if length > MIN_FFT_FILL * fft_length:
            lengths.append(length)
        fft_length //= 2
    return [length for length in lengths if length >= MIN_SEGMENT_LENGTH]


class WindowRequest(Record, frozen=True, eq=True):
    """Each field is the option of the same name."""

    window: int | None = None
    window_features: tuple[str, ...] = ()
    band: tuple[str, ...] = ()
    rate: float | None = None  # Hz; a log may supply it after the options are read
    allow_quieter: bool = False

    def __post_init__(self) -> None:
        if (self.band or self.allow_quieter) and not self.window:
            raise TinyforestError("--band and --allow-quieter need windows: give --window too")
        if self.band and (self.window or 0) < MIN_SEGMENT_LENGTH:
            raise TinyforestError(f"--band needs a longer window: give --window {MIN_SEGMENT_LENGTH} or more")
        require_at_most(len(self.frequency_ranges), MAX_REQUESTED_BANDS, "bands", "give fewer --band")

    @cached_property
    def frequency_ranges(self) -> list[tuple[float, float]]:
        """The low and high edge of each distinct --band, in Hz."""
        return list(dict.fromkeys(map(_parse_band, self.band)))

    @property
    def requires_spectrum(self) -> bool:
        return bool(self.band) or any(name in SEGMENT_FEATURES for name in self.window_features)

    def list_segment_lengths(self) -> list[int]:
        """Return the usable segment lengths, longest first. A shorter one must resolve every --band."""
        lengths = list_segment_lengths(self.window or 1)
        if not self.band:
            return lengths
        if not (rate := self.rate):
            raise TinyforestError("--band is in hertz, and the log gives no sample rate: add --rate HZ")
        for low, high in self.frequency_ranges:
            if high > rate / 2:
                raise TinyforestError(
                    f"--band {low:g}:{high:g} goes above {rate / 2:g} Hz, half the sample rate: lower it"
                )
            if high < (resolution := rate / lengths[0]) / 2:
                hint = "raise --window" if lengths[0] <= MAX_SEGMENT_LENGTH // 2 else "sample more slowly"
                raise TinyforestError(
                    f"--band {low:g}:{high:g} is below the spectrum's first bin, {resolution:g} Hz: {hint}"
                )
        min_width = min(high - low for low, high in self.frequency_ranges)
        return lengths[:1] + [length for length in lengths[1:] if rate / length <= min_width]


def _parse_band(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.lower().replace("hz", "").split(":"))
    except ValueError:
        raise TinyforestError(f"--band {text!r} is not LOW:HIGH in hertz: give one such as 90:130") from None
    if not 0 <= low < high < math.inf:
        raise TinyforestError(f"--band {text} needs 0 <= LOW < HIGH: give one such as 90:130")
    return low, high
