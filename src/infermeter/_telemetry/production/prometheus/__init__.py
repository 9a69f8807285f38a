"""Reading a fleet from Prometheus, in a number of queries that does not grow with it."""
