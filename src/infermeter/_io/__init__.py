"""Plumbing for users' files and for HTTP off the hot path."""
