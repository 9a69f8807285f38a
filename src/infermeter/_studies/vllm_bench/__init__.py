"""A translation of the command line and output of `vllm bench serve`."""
