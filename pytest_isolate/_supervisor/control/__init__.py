"""Serving each pytest in the sandbox: its requests and what it is doing."""
