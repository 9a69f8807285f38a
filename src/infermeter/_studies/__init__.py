"""The jobs: loops over one function that measures a spec."""
