"""Tests that run in a child: forking it, following it and closing it."""
