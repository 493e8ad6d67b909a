"""Running tests in children, and reporting them through pytest."""
