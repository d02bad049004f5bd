"""`fitted`, the default initializer. docs/fitted.md explains it, and benchmarks/ablate_fitted.py measures each part."""
