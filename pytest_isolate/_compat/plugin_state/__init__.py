"""What the hooks of a conftest or of an unknown plugin gather in a child, carried back to the session."""
