"""The signals that stop a test at its deadline, and reading the stack traces that it leaves."""

import signal

from pytest_isolate._linux.unpatched import os
from pytest_isolate._model import display

MAX_TRACE_BYTES = 64 * 1024
STDERR_TAIL_CHARACTERS = 2000  # searched for the error that an rlimit caused
# Sent at a deadline. The receiver prints every thread's stack and dies.
TRACE_SIGNAL: int = getattr(signal, "SIGRTMAX", signal.SIGVTALRM)
# Sent first to a pytest that runs the test itself. The receiver raises an exception in the test.
INTERRUPT_SIGNAL: int = signal.SIGRTMAX - 1 if hasattr(signal, "SIGRTMAX") else signal.SIGPROF
TRACE_PATIENCE_SECONDS = 0.5


def read_trace(descriptor: int) -> str:
    """The stacks that faulthandler wrote, without the frames of the test runner."""
    text = os.pread(descriptor, MAX_TRACE_BYTES, 0).decode(errors="replace")
    runner = ("/_pytest/", "/pluggy/", "/pytest_isolate/", "/pytest/__main__.py", "/bin/pytest", "<frozen ")
    lines = [
        line
        for line in text.splitlines()
        if not (line.startswith("  File") and any(p in line for p in runner))
    ]
    stacks = "\n".join(lines).partition("\nExtension modules:")[0].partition("\nCurrent thread's C stack")[0]
    return display.printable(stacks.strip(), keep="\n")
