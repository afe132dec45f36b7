"""Writes a model as a C library and a project around it."""
