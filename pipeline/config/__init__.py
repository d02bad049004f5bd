"""The workflow: its keys, and reading it from a file. docs/workflow.md describes every key."""
