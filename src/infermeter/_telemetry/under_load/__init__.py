"""The server's own figures during a measurement."""
