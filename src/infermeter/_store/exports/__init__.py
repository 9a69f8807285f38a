"""A result as data for other programs. The formats that people read are the report's."""
