"""A continuous-batching server on a virtual clock."""
