"""The options of a feature pipeline, and their validation."""

from tinyforest.common.errors import TinyforestError
from tinyforest.common.limits import MAX_WINDOW, require_at_most
from tinyforest.common.records import Record
from tinyforest.features.conditioning import MAX_HIGHPASS, MIN_HIGHPASS
from tinyforest.features.window_request import choose_running_sums

MAX_ROW_INTERVAL = 1_000_000_000  # rows in a hop or a recording
MAX_DEBOUNCE_LENGTH = 32  # the generated C stores past verdicts as the bits of one word
PURGED_TIME_CONSTANTS = 3  # older rows have 5% of the weight in a moving average


class FeatureSettings(Record, frozen=True, eq=True):
    window: int | None = None
    hop: int | None = None  # defaults to the window length: no overlap
    window_features: tuple[str, ...] = ()  # empty for the default statistics
    expressions: tuple[str, ...] = ()  # each NAME=EXPRESSION
    steady: tuple[int, int] | None = None  # debounce: alarm when K of the last N verdicts are anomalies
    recording: str | None = None  # a column whose value changes where a new recording starts
    recording_rows: int | None = None  # or the length of every recording
    smooth: int | None = None  # the time constant of the moving averages, in rows
    highpass_cutoff: float | None = None  # cycles per sample
    active: str | None = None  # the condition under which the machine runs

    def __post_init__(self) -> None:
        if self.window is not None:
            self._validate_window(self.window)
        elif self.hop is not None or self.window_features:
            raise TinyforestError("--hop and --window-features need windows: give --window too")
        if self.highpass_cutoff is not None and not MIN_HIGHPASS <= self.highpass_cutoff <= MAX_HIGHPASS:
            raise TinyforestError(
                "--highpass must be from 1/20,000 to 1/4 of the sample rate: correct it or --rate"
            )
        if self.smooth and self.window:
            raise TinyforestError("--smooth averages rows, which --window already does: give one of them")
        if self.steady and not 1 <= self.steady[0] <= self.steady[1] <= MAX_DEBOUNCE_LENGTH:
            raise TinyforestError(f"--steady K/N needs 1 <= K <= N <= {MAX_DEBOUNCE_LENGTH}, such as 3/5")
        if not self.is_stateful and (self.recording is not None or self.recording_rows is not None):
            raise TinyforestError("recordings matter only to --window, --smooth and --steady: give one too")
        if self.recording_rows is not None and self.recording_rows < self.window_length:
            raise TinyforestError(f"--recording-rows {self.recording_rows} holds no whole window: raise it")
        require_at_most(
            self.recording_rows or 0, MAX_ROW_INTERVAL, "rows a recording", "lower --recording-rows"
        )

    def _validate_window(self, window: int) -> None:
        if window < 2:
            raise TinyforestError(f"--window must be 2 or more, got {window}")
        if self.hop_length < 1:
            raise TinyforestError(f"--hop must be 1 or more, got {self.hop}")
        require_at_most(window, MAX_WINDOW, "samples a window", "lower --window")
        require_at_most(self.hop_length, MAX_ROW_INTERVAL, "samples a hop", "lower --hop")
        choose_running_sums(self.window_features, window)

    @property
    def window_length(self) -> int:
        """Rows that each verdict is computed from."""
        return self.window or 1

    @property
    def hop_length(self) -> int:
        """Rows from one verdict to the next."""
        return self.window_length if self.hop is None else self.hop

    @property
    def overlap_count(self) -> int:
        """The number of later windows that share samples with a window."""
        return (self.window_length - 1) // self.hop_length

    @property
    def dependency_length(self) -> int:
        """The number of later feature rows that share readings with one, in a window or an average."""
        return PURGED_TIME_CONSTANTS * self.smooth if self.smooth else self.overlap_count

    @property
    def is_stateful(self) -> bool:
        """Whether a verdict depends on earlier rows, so that the generated C has `init` and `push`."""
        return bool(self.window or self.steady or self.smooth)

    @property
    def is_identity(self) -> bool:
        """Whether the input columns are the features, and each row is scored independently."""
        return not (self.is_stateful or self.expressions) and self.active is None


def parse_steady(text: str) -> tuple[int, int]:
    """K and N from `text`, written "K/N" or "K of N"."""
    try:
        min_votes, history_length = map(int, text.replace("of", "/").split("/"))
    except ValueError:
        raise TinyforestError(f"--steady {text!r} is not K/N: give 3/5 for 3 of the last 5") from None
    return min_votes, history_length
