"""Converts data to SVG coordinates, so that the templates only lay out text."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from tinyforest.common.arrays import Floats

TICK_MULTIPLES = (1, 2, 5, 10)
MAX_TICK_COUNT = 7


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    format_tick: Callable[[float], str] = "{:,.7g}".format
    min_step: float = 0  # 1 for an axis of counts

    def normalize(self, values: ArrayLike) -> Floats:
        """`values` as fractions of the axis, clipped to 0..1."""
        return ((np.asarray(values, np.float64) - self.low) / (self.high - self.low)).clip(0, 1)

    @property
    def ticks(self) -> list[float]:
        min_step = max((self.high - self.low) / (MAX_TICK_COUNT - 1), self.min_step)
        decade = 10.0 ** math.floor(math.log10(min_step))
        step = next(decade * multiple for multiple in TICK_MULTIPLES if decade * multiple >= min_step * 0.999)
        first, last = math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9)
        return [index * step for index in range(first, last + 1)]


@dataclass(frozen=True)
class Mark:
    """An SVG path with the CSS classes `style`. The legend lists it if it has a `label`."""

    style: str
    path: str
    label: str


@dataclass(frozen=True)
class Caption:
    text: str
    x: float
    y: float
    anchor: str


@dataclass
class Chart:
    """The `add_` methods take data coordinates. All attributes are in pixels."""

    LEFT: ClassVar = 66
    TOP: ClassVar = 22

    description: str  # for a screen reader
    x_axis: Axis
    y_axis: Axis
    width: int = 480
    height: int = 300
    marks: list[Mark] = field(default_factory=list)
    captions: list[Caption] = field(default_factory=list)

    @property
    def right(self) -> int:
        return self.width - 20

    @property
    def bottom(self) -> int:
        return self.height - 44

    def project_x(self, values: ArrayLike) -> Floats:
        return (self.LEFT + self.x_axis.normalize(values) * (self.right - self.LEFT)).round(1)

    def project_y(self, values: ArrayLike) -> Floats:
        return (self.bottom - self.y_axis.normalize(values) * (self.bottom - self.TOP)).round(1)

    def add_line(self, xs: ArrayLike, ys: ArrayLike, style: str, label: str = "") -> None:
        """A NaN in `ys` leaves a gap."""
        runs = _split_at_gaps(ys, xs)
        path = "".join("M" + "L".join(self._format_points(x, y)) + "h0" for y, x in runs)
        self.marks.append(Mark(f"line {style}", path, label))

    def add_bars(self, edges: Floats, heights: ArrayLike, style: str, label: str = "") -> None:
        outline = self._format_points(np.repeat(edges, 2), np.pad(np.repeat(heights, 2), 1))
        self.marks.append(Mark(f"area {style}", "M" + "L".join(outline), label))

    def add_band(self, xs: Floats, lows: Floats, highs: Floats, style: str, label: str = "") -> None:
        """A NaN in `lows` leaves a gap."""
        outlines = (
            self._format_points(np.append(x, x[::-1]), np.append(high, low[::-1]))
            for low, high, x in _split_at_gaps(lows, highs, xs)
        )
        self.marks.append(Mark(f"band {style}", "".join(f"M{'L'.join(each)}z" for each in outlines), label))

    def add_points(self, xs: ArrayLike, ys: ArrayLike, style: str, label: str = "") -> None:
        """Each point is a zero-length line with round caps."""
        if points := self._format_points(xs, ys):
            self.marks.append(Mark(f"dots {style}", "".join(f"M{point}h0" for point in points), label))

    def add_rectangles(self, rectangles: Floats, style: str, label: str = "") -> None:
        """Each row of `rectangles` is left, right, bottom and top."""
        if len(rectangles):
            sides = np.hstack([self.project_x(rectangles[:, :2]), self.project_y(rectangles[:, 2:])])
            path = "".join(
                f"M{left:g} {low:g}H{right:g}V{high:g}H{left:g}z" for left, right, low, high in sides
            )
            self.marks.append(Mark(f"cells {style}", path, label))

    def add_caption(self, x: float, y: float, text: str) -> None:
        """`text` ends just above the point (`x`, `y`)."""
        self.captions.append(Caption(text, float(self.project_x(x)), float(self.project_y(y)) - 4, "end"))

    def add_vertical_line(self, value: float, text: str) -> None:
        x = float(self.project_x(value))
        self.marks.append(Mark("line rule", f"M{x:g} {self.TOP - 2}V{self.bottom}", ""))
        anchor = ("start", "middle", "middle", "middle", "end")[
            round(4 * float(self.x_axis.normalize(value)))
        ]
        self.captions.append(Caption(text, x, self.TOP - 8, anchor))

    def _format_points(self, xs: ArrayLike, ys: ArrayLike) -> list[str]:
        """Consecutive points at the same position are merged."""
        points = np.column_stack([self.project_x(xs), self.project_y(ys)])
        return [f"{x:g} {y:g}" for x, y in points[np.diff(points, axis=0, prepend=-1).any(axis=1)]]


def _split_at_gaps(*series: ArrayLike) -> list[Floats]:
    """The runs (series x points) in which the first of `series` is not NaN."""
    values = np.array(series, np.float64)
    return np.hsplit(values, np.flatnonzero(np.diff(~np.isnan(values[0]), prepend=False)))[1::2]
