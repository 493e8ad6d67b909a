"""Every process: frozen values for what was asked, what was achieved and how a test ended."""
