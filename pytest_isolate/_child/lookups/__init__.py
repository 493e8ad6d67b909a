"""Watching which variables and files Python code asks for, in a session and in its children."""
