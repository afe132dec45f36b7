"""Option values: type conversion, validation, tinyforest.toml, and the settings of each stage."""

import difflib
import math
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self, get_origin

import msgspec

from tinyforest.common.errors import TinyforestError
from tinyforest.common.records import Record
from tinyforest.common.units import PERIOD_SECONDS, parse_size
from tinyforest.data.options import ReadOptions
from tinyforest.features.column_limits import ColumnLimits, format_assignments
from tinyforest.features.settings import FeatureSettings, parse_steady
from tinyforest.features.smoothing import parse_smoothing_length
from tinyforest.features.window_request import WindowRequest
from tinyforest.forest.settings import ForestSettings
from tinyforest.model.option_table import (
    DIALECT_OPTIONS,
    OPTION_TYPES,
    OPTIONS,
    TRAIN_OPTIONS,
    OptionFields,
    format_flag,
)

CONFIG_PATH = Path("tinyforest.toml")
WINDOW_RATE_TOLERANCE, SMOOTHING_RATE_TOLERANCE = 0.05, 0.25  # relative; a spectrum shifts with the rate
_NUMBER_PATTERN = r"\s*((?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)\s*"


class SelectionSettings(Record, frozen=True, eq=True):
    """How to select trees and set the threshold."""

    method: str | None = None  # default: greedy given a budget or labels, otherwise none
    false_alarms: float = 0.01  # target fraction of normal rows that alarm
    contamination: float | None = None  # fraction of the unlabelled rows that are faults
    threshold: str | None = None  # overrides false_alarms and contamination
    overlap: int = 0  # feature rows at most this many positions apart share readings
    compute_curves: bool = True  # for the report only: affects neither trees nor threshold

    def __post_init__(self) -> None:
        if not 0 <= self.false_alarms < 1:
            raise TinyforestError(f"--false-alarms must be below 100%, got {self.false_alarms:.0%}")
        if self.contamination is not None and not 0 <= self.contamination <= 0.5:
            raise TinyforestError(f"--contamination must be 0 to 0.5, got {self.contamination}")
        if self.threshold is not None:
            parse_threshold(self.threshold)


class Options(OptionFields, frozen=True, eq=True):
    """Validated options. A model saves all of them, so a changed default does not affect it."""

    def __post_init__(self) -> None:
        if self.rate is not None and not 0 < self.rate < math.inf:
            raise TinyforestError(f"--rate must be a positive number of rows per second, got {self.rate}")
        if self.learn_on_device and self.select in ("tiws", "none"):
            raise TinyforestError(
                f"--learn-on-device needs the default detector: drop --select {self.select}"
            )
        if self.learn_on_device and (self.loadable or self.compatible_with):
            raise TinyforestError(
                "a loaded model would void each unit's profile: drop --loadable and --compatible-with, "
                "or --learn-on-device"
            )
        # Each property validates the options that it reads.
        _ = self.read_options, self.feature_settings, self.forest_settings
        self._create_selection_settings(self.verdicts_per_second or math.inf)  # the log may supply the rate
        _ = self.window_request, self.flash_bytes, self.ram_bytes, self.column_limits
        if self.loadable and self.kind not in (None, "standard"):
            raise TinyforestError(
                f"{self.kind} trees cannot be loaded at run time: train with --kind standard"
            )
        if self.loadable and self.optimize != "size":
            raise TinyforestError("--optimize speed compiles trees to code, which cannot be loaded: use size")

    def override(self, values: Mapping[str, Any], allowed: Collection[str] | None = None) -> Self:
        """A copy with `values` applied. None values are skipped; a name outside `allowed` is an error."""
        values = {name: value for name, value in values.items() if value is not None}
        _validate_names(values, TRAIN_OPTIONS if allowed is None else allowed)
        cleared = {"threshold": None} if values.keys() & {"false_alarms", "contamination"} else {}
        changes = cleared | {name: _convert_value(name, value) for name, value in values.items()}
        return self.replace(**changes) if changes else self

    def without_dialect(self) -> Self:
        """A copy with the options that describe a data file reset to their defaults."""
        defaults = OptionFields()
        return self.replace(**{name: getattr(defaults, name) for name in DIALECT_OPTIONS})

    def uses_distance_term(self, has_labels: bool) -> bool:
        """Whether training builds the default detector rather than a pure forest.

        `has_labels` says whether any training row is labelled.
        """
        if self.select is not None:
            return self.select not in ("tiws", "none")
        names_forest = self.kind is not None or self.forest_settings.replace(seed=0) != ForestSettings()
        has_budget = any(limit is not None for limit in (self.board, self.flash, self.ram, self.max_cycles))
        return has_labels or has_budget or self.learn_on_device or not names_forest

    @cached_property
    def column_limits(self) -> ColumnLimits:
        return ColumnLimits.parse(self.range, self.tolerance)

    @cached_property
    def read_options(self) -> ReadOptions:
        recording = () if self.recording in (None, *self.id, *self.category) else (str(self.recording),)
        settings, rate_tolerance = self.feature_settings, None
        if settings.window or settings.smooth:
            rate_tolerance = WINDOW_RATE_TOLERANCE if settings.window else SMOOTHING_RATE_TOLERANCE
        return self._create_settings(
            ReadOptions,
            ids=self.id + recording,
            categories=self.category,
            is_stateful=settings.is_stateful,
            rate_tolerance=rate_tolerance,
            has_window_history=self.hop not in (None, self.window) or self.highpass is not None,
        )

    @cached_property
    def feature_settings(self) -> FeatureSettings:
        steady = parse_steady(self.steady) if self.steady else None
        smooth = None if self.smooth is None else parse_smoothing_length(self.smooth)
        if self.highpass is not None and not self.window:
            raise TinyforestError("--highpass filters the samples of windows: give --window too")
        cutoff = self.highpass / self.rate if self.highpass is not None and self.rate else None
        return self._create_settings(
            FeatureSettings, expressions=self.feature, steady=steady, smooth=smooth, highpass_cutoff=cutoff
        )

    @cached_property
    def window_request(self) -> WindowRequest:
        return self._create_settings(WindowRequest)

    @cached_property
    def forest_settings(self) -> ForestSettings:
        return self._create_settings(ForestSettings, kind="standard" if self.kind is None else self.kind)

    @cached_property
    def selection_settings(self) -> SelectionSettings:
        return self._create_selection_settings(self.verdicts_per_second)

    def _create_selection_settings(self, verdicts_per_second: float | None) -> SelectionSettings:
        return self._create_settings(
            SelectionSettings,
            method=self.select,
            false_alarms=parse_false_alarms(str(self.false_alarms), verdicts_per_second),
            contamination=None
            if self.contamination is None
            else _parse_contamination(str(self.contamination)),
            threshold=None if self.threshold is None else str(self.threshold),
            overlap=self.feature_settings.dependency_length,
        )

    @property
    def verdicts_per_second(self) -> float | None:
        return self.rate and self.rate / self.feature_settings.hop_length

    @property
    def flash_bytes(self) -> int | None:
        return None if self.flash is None else parse_size(self.flash, "--flash")

    @property
    def ram_bytes(self) -> int | None:
        return None if self.ram is None else parse_size(self.ram, "--ram")

    def _create_settings[T: Record](self, settings_type: type[T], **parsed: Any) -> T:
        """Fill each field of `settings_type` from `parsed`, or else from the option of the same name."""
        values = {name: getattr(self, name) for name in settings_type.__struct_fields__ if name in OPTIONS}
        for name, value in values.items():
            if OPTIONS[name].is_comma_list and len(value) == 1:
                values[name] = tuple(item.strip() for item in value[0].split(","))
        return settings_type(**values | parsed)


def read_config_defaults(saved: Options | None = None) -> dict[str, Any]:
    """The options in ./tinyforest.toml; given a model's `saved` options, only those that it leaves unset."""
    if not CONFIG_PATH.is_file():
        return {}
    try:
        document = tomllib.loads(CONFIG_PATH.read_text(encoding="utf-8-sig"))
        defaults = {name.replace("-", "_"): value for name, value in document.items()}
        _validate_names(defaults, TRAIN_OPTIONS)
        for name, value in defaults.items():
            _convert_value(name, value)
    except TinyforestError as error:
        raise TinyforestError(f"{CONFIG_PATH}: {error}") from error
    except (ValueError, RecursionError) as error:
        raise TinyforestError(f"{CONFIG_PATH} is not TOML in UTF-8 ({error}): correct it") from error
    if saved is None:
        return defaults
    unset = [*DIALECT_OPTIONS, *(name for name in ("board", "name", "label") if getattr(saved, name) is None)]
    return {name: value for name, value in defaults.items() if name in unset}


def parse_false_alarms(text: str, verdicts_per_second: float | None = None) -> float:
    """The fraction of normal verdicts that may alarm, from `1%`, `0.01` or `1/hour`."""
    match = re.fullmatch(rf"{_NUMBER_PATTERN}(%|/\s*({'|'.join(PERIOD_SECONDS)}))?\s*", text.lower())
    if not match:
        raise TinyforestError(f"--false-alarms {text!r} is not a rate: write it as 1%, 1/hour or 1/day")
    fraction, unit, period = float(match[1]), match[2], match[3]
    if period:
        if not verdicts_per_second:
            raise TinyforestError(
                f"--false-alarms {text} needs the sample rate, which the log does not give: add --rate HZ"
            )
        fraction /= PERIOD_SECONDS[period] * verdicts_per_second
    elif unit:
        fraction /= 100
    if fraction >= 1:
        raise TinyforestError(f"--false-alarms {text} lets every row alarm: give a lower rate, such as 1%")
    return fraction


def parse_threshold(text: str) -> tuple[float, str]:
    """The value from 0 to 1, and its unit: "" for a score, "s" for a scaled score, "%" for a quantile."""
    if match := re.fullmatch(rf"{_NUMBER_PATTERN}([s%]?)\s*", text.lower()):
        value = float(match[1]) / (100 if match[2] == "%" else 1)
        if value <= 1:
            return value, match[2]
    raise TinyforestError(
        f"--threshold {text!r}: give a score up to 1 (0.6), a scaled score (0.5s) or a percentile (95%)"
    )


def _parse_contamination(text: str) -> float:
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise TinyforestError(f"--contamination {text!r} is not a fraction: give 0.05 or 5%") from None


def _validate_names(names: Collection[str], allowed: Collection[str]) -> None:
    for name in names:
        if name not in OPTIONS:
            matches = difflib.get_close_matches(name, OPTIONS, n=1)
            hint = f"did you mean {matches[0]}?" if matches else "tinyforest train --help lists them"
            raise TinyforestError(f"there is no option {name!r}: {hint}")
        if name not in allowed:
            raise TinyforestError(f"{format_flag(name)} cannot change a saved model here: give it to train")


def _convert_value(name: str, value: Any) -> Any:
    """`value` in the declared type of the option `name`. Accepts text, paths and NumPy values."""
    value_type = OPTION_TYPES[name]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, str) and get_origin(value_type) is tuple:
        value = (value,)
    elif isinstance(value, Mapping) and "=" in (OPTIONS[name].metavar or ""):
        value = format_assignments(value)
    try:
        return msgspec.convert(
            value.tolist() if hasattr(value, "tolist") else value, value_type, strict=False
        )
    except msgspec.ValidationError as error:
        raise TinyforestError(
            f"{format_flag(name)} cannot be {value!r} ({str(error).lower()}): see --help"
        ) from None
