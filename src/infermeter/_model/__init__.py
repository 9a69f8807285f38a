"""The frozen types that every other package shares, and how flags become them."""
