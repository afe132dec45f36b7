"""Converts a forest into an integer model, whose NumPy evaluator is the reference for all generated C."""
