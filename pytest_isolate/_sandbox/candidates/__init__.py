"""Laying a candidate over a base tree that never changes."""
