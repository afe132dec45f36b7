"""Turns a model and a log into quality metrics, a drift test and the HTML report."""
