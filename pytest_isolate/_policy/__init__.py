"""Frozen values: what was asked, what was achieved, and how a child ended."""
