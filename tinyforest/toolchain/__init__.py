"""Compiles, links and runs generated C: on the host and on emulators."""
