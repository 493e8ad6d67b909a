"""The caller: the `pytest-isolate` command."""
