"""Other tools' results, one file per tool. `files.import_files` is the way in."""
