"""A sandbox's own loopback, and the services that it is allowed."""
