"""The caller: `run` and `run_async`. Each job has a supervisor of its own, in a new process."""
