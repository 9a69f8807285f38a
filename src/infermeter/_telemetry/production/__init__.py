"""`observe`: a fleet's readings, from Prometheus or its pages, and the figures and findings that they give."""
