"""A 16-bit real FFT, bit for bit as templates/pipeline/fft.c.j2 computes it.

Each stage is scaled so that it preserves the Euclidean norm (Parseval's theorem). No intermediate value can
therefore exceed the norm of the input, plus rounding errors of under 100.
"""

from functools import cache
from typing import Literal

import numpy as np

from tinyforest.common.arrays import Ints, Rows

AMPLITUDE = 32766  # 1 in Q15, less enough that the rounded powers of a twiddle factor fit 16 bits
SQRT_HALF = 23170  # in Q15

type Taper = Literal["sine", "hann"]
type Complex = tuple[Rows, Rows]  # the real and imaginary parts, as int32


@cache
def compute_half_taper(length: int, taper: Taper = "sine") -> Ints:
    """Entries 0 to `length` // 2 of a periodic window function. The sine window is also the twiddle table."""
    sines = np.sin(np.pi * np.arange(length // 2 + 1) / length)
    return np.rint(AMPLITUDE * sines ** (2 if taper == "hann" else 1)).astype(np.int64)


def compute_taper(length: int, taper: Taper) -> Ints:
    """All `length` entries of the window function, in Q15."""
    indices = np.arange(length)
    return compute_half_taper(length, taper)[np.minimum(indices, length - indices)]


@cache
def compute_bit_reversal(count: int) -> Ints:
    """The indices below `count`, a power of two, each with its bits reversed."""
    return np.arange(count).reshape((2,) * (count.bit_length() - 1)).T.ravel()


def _multiply(a: Complex, b: Complex) -> Complex:
    """`a` times `b`, which is in Q15, rounded."""
    return (a[0] * b[0] - a[1] * b[1] + (1 << 14)) >> 15, (a[0] * b[1] + a[1] * b[0] + (1 << 14)) >> 15


def _get_twiddles(angles: Ints, length: int) -> Complex:
    """exp(-i pi `angles` / `length`) in Q15, as a column, for `angles` of 0 to `length` / 2."""
    sines = compute_half_taper(length).astype(np.int32)[:, None]
    return sines[length // 2 - angles], -sines[angles]


@cache
def compute_group_twiddles(length: int) -> tuple[Complex, Complex, Complex]:
    """The twiddle factor of each group of radix-4 butterflies, its square and its cube."""
    first = _get_twiddles(4 * compute_bit_reversal(length // 2)[::4], length)
    second = _multiply(first, first)
    return first, second, _multiply(first, second)


def transform_pairs(samples: Rows) -> Complex:
    """The complex FFT of the pairs of int32 `samples` (length x segments), in bit-reversed order."""
    length, group_count = len(samples), 1
    parts = samples[0::2].copy(), samples[1::2].copy()
    if length.bit_length() % 2:  # an odd number of radix-2 stages
        for upper, lower in (part.reshape(2, -1) for part in parts):
            upper[:], lower[:] = (
                (terms * SQRT_HALF + (1 << 14)) >> 15 for terms in (upper + lower, upper - lower)
            )
        group_count = 2
    while group_count < length // 2:
        real, imaginary = (part.reshape(group_count, 4, -1).swapaxes(0, 1) for part in parts)
        # The first group's twiddle factor is 1.
        for quarter, (cosines, sines) in enumerate(compute_group_twiddles(length), 1):
            points = real[quarter, 1:], imaginary[quarter, 1:]
            points[0][:], points[1][:] = _multiply(points, (cosines[1:group_count], sines[1:group_count]))
        rotated = imaginary[1] - imaginary[3], real[3] - real[1]
        for part, term in zip((real, imaginary), rotated, strict=True):
            even, odd, difference = part[0] + part[2], part[1] + part[3], part[0] - part[2]
            part[0], part[1], part[2], part[3] = even + odd, even - odd, difference + term, difference - term
            part >>= 1
        group_count *= 4
    return parts


def compute_bin_powers(samples: Rows) -> Rows:
    """2 |DFT|^2 / length of the int32 `samples` (length x segments), for the bins 1 to length / 2."""
    length = len(samples)
    bins, reversal = np.arange(length // 4), compute_bit_reversal(length // 2)
    real, imaginary = transform_pairs(samples)
    direct, mirrored = reversal[bins], reversal[-bins]
    even = (real[direct] + real[mirrored]) >> 1, (imaginary[direct] - imaginary[mirrored]) >> 1
    odd = imaginary[direct] - even[1], even[0] - real[direct]
    odd = _multiply(odd, _get_twiddles(2 * bins, length))
    lower, upper = (
        np.square(even[0] + sign * odd[0]) + np.square(even[1] + sign * odd[1]) for sign in (1, -1)
    )
    return np.vstack([lower[1:], np.square(real[1]) + np.square(imaginary[1]), upper[::-1]])
