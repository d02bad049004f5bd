"""The workflow schema, one module a section. docs/workflow.md describes every key."""
