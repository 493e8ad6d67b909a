"""Judging a run, and writing its JUnit and JSON results."""
