"""The `pytest-isolate` command."""
