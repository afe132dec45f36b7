"""Test vectors, and the bit-exact comparison of generated C with the NumPy reference."""
