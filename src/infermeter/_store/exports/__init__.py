"""A result in other formats, one file per format. `formats.export` is the way in."""
