"""A translation of perf_analyzer's command line and output."""
