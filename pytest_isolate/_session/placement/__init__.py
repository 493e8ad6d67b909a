"""Where each test runs, which is settled before any starts."""
