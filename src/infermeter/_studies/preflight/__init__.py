"""Single requests to the server outside the load."""
