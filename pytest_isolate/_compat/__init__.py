"""The session and its children: pytest's private API, and plugins and libraries that need care."""
