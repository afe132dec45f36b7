"""From a log to a model: sampling, tree selection, cross-validation, the threshold and updates."""
