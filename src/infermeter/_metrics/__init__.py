"""Records to figures and verdicts."""
