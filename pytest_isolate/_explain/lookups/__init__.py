"""Watching which variables Python code asks for and, under `suggest`, which files."""
