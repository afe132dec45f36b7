"""Isolation forests of three kinds, stored in flat arrays, with their floating-point scores."""
