"""The supervisor, outside the walls: the event loop, deadlines, kept outputs and the run's result."""
