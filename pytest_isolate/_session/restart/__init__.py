"""Going on in a new session after a test has ended the last one."""
