"""The saved model: its options, schema, hash, file format and migrations."""
