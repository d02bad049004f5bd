"""Self-contained HTML pages. Only `command` and `subjects` are light enough to import when the program starts."""
