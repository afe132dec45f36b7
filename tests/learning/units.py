"""Simulated units of one product, each mounted differently."""

import functools

import numpy as np

import tinyforest

WINDOW = 64


def generate_rows(count, seed, offset=0.0, noise=1.0):
    """Four sensors; the second follows the first. `offset` moves them all, in deviations."""
    rows = np.random.default_rng(seed).normal(size=(count, 4)) * noise
    rows[:, 1] = 0.9 * rows[:, 0] + 0.3 * rows[:, 1]
    return ((rows + offset * np.array([1, -1, 0.5, 2])) * [1, 0.01, 3, 20] + [0, 2, 40, 1000]).astype(
        np.float32
    )


def generate_vibration(window_count, seed, frequency=0.11, amplitude=300):
    rng, time = np.random.default_rng(seed), np.arange(window_count * WINDOW)
    signal = amplitude * (np.sin(2 * np.pi * frequency * time) + 0.2 * rng.normal(size=len(time)))
    return signal.round()[:, None]


@functools.cache
def train_row_detector(**options):
    return tinyforest.train(generate_rows(1500, 0), learn_on_device=True, board="uno", **options)


@functools.cache
def train_window_detector(**options):
    data = generate_vibration(300, 0)
    return tinyforest.train(
        data, window=WINDOW, learn_on_device=True, board="uno", flash="11KB", ram=1200, **options
    )


@functools.cache
def train_labelled_detector():
    """The labelled faults lie in a narrow band of the third sensor, where distance alone does not alarm."""
    rows, labels = generate_rows(4000, 0), np.arange(4000) % 20 == 0
    rows[labels] = generate_band_faults(200, 1)
    rows[~labels] = avoid_fault_band(rows[~labels])
    return tinyforest.train(rows, labels.astype(int), learn_on_device=True, board="uno", flash=7000, ram=1024)


def generate_band_faults(count, seed):
    rows = generate_rows(count, seed)
    rows[:, 2] = np.random.default_rng(seed).uniform(43.5, 44.5, count)
    return rows


def avoid_fault_band(rows):
    rows[:, 2] -= 4 * (abs(rows[:, 2] - 44) < 1)
    return rows
