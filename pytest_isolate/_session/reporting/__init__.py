"""From a test's events to its reports, the summary and the result."""
