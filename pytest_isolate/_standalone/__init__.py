"""What a Python that lacks this package gets. It works from 3.8 on, and imports nothing else of ours."""
