"""Private xdist workers: a sandbox for each, and the files that go in and come back."""
