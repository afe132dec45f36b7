"""From a model and batches of rows to predictions and feature attributions."""
