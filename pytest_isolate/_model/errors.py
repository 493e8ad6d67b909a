"""The ways in which isolation itself goes wrong, and the exit statuses."""

EXIT_TESTS_FAILED = 1
EXIT_SESSION_ENDED = 2
EXIT_FAULT = 3
EXIT_USAGE = 4
EXIT_NOT_ISOLATED = 69  # EX_UNAVAILABLE of sysexits.h
EXIT_DEADLINE = 124  # as timeout(1)
EXIT_NOT_EXECUTABLE, EXIT_NOT_FOUND = 126, 127  # as a shell
EXIT_READER_LEFT = 141  # as a shell reports SIGPIPE


class BadValue(ValueError):
    """The user gave something that we do not accept."""


class BadTree(BadValue):
    """An unread tree has something in the way of the operator's paths."""


class Unavailable(Exception):
    """This host does not offer a mechanism."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.remedy = remedy


class Fault(Exception):
    """pytest-isolate broke. This is never a test failure."""
