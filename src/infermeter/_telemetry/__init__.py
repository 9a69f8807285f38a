"""What servers and GPUs say about themselves."""
