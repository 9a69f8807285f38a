"""The sockets, the clock and the worker processes."""
