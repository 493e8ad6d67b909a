"""`pytest-isolate suggest`: one run with open walls, and the settings that it calls for."""
