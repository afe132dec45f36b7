"""Reads files, streams and serial lines as batches of named columns, and samples them."""
