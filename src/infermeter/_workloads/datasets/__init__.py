"""Prompts and conversations: file.py reads them, library.py sizes them, workload.py sends them."""
