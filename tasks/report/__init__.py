"""Self-contained HTML pages. Only `files` is light enough to import when the program starts."""
