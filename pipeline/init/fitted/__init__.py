"""`fitted`, the default initializer. docs/methods.md explains it; benchmarks/ablate_fitted.py measures each part."""
