"""A child, the process of one test or of a few: it runs pytest's protocol and sends events."""
