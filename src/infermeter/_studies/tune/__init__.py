"""`tune`: launch an engine with each setting, measure every cohort, and find the front."""
