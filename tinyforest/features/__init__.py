"""Turns input columns into features, through a `FeaturePipeline`."""
