"""Byte layouts of an integer model, their costs, and the generated C."""
