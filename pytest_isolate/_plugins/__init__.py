"""Other plugins and libraries: the table of those that we know, and those that need care."""
