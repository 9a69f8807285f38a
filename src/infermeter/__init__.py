"""Measure, tune, observe and size inference servers."""
