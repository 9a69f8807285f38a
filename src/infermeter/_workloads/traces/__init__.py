"""Recorded traffic: file.py reads it, recording.py settles its units, workload.py replays it."""
