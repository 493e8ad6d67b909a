"""A pytest in a virtual environment that lacks this package: one plugin file, which `run` hands it."""
