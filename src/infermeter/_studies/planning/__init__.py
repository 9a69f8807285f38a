"""Answers without a server: fitting, predicting and planning."""
