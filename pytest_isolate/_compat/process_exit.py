"""What Python does as a process ends, for those of ours, which leave by os._exit."""

import atexit


def disown_handlers() -> None:
    """In a new process. What its parent registered is for the parent to run."""
    atexit._clear()


def end_child() -> None:
    atexit._run_exitfuncs()
