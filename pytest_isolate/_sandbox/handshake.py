"""How the keeper and init tell the supervisor of each step of a launch, and of a step that failed."""

import contextlib
import errno
import traceback
from collections.abc import Iterator

from pytest_isolate._linux import host, namespaces, processes
from pytest_isolate._model.errors import EXIT_FAULT, Fault, Unavailable
from pytest_isolate._protocol import launch_messages as messages
from pytest_isolate._protocol.packets import PacketSocket

_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)


def exchange(control: PacketSocket, step: messages.Handshake) -> list[int]:
    """Report a step, and wait for leave to take the next. Returns the descriptors that come with it."""
    control.send(step)
    answer = control.next()
    if answer is None:
        raise Fault("the supervisor has given up the launch")
    return answer.descriptors


@contextlib.contextmanager
def trying_walls() -> Iterator[None]:
    """Only an error in here says that the host lacks these walls, and not if we merely ran out of room."""
    try:
        yield
    except OSError as error:
        if error.errno in _EXHAUSTED:
            raise
        raise Unavailable(host.explain(error), namespaces.remedy_for(error)) from None


@contextlib.contextmanager
def reporting_failure(control: PacketSocket) -> Iterator[None]:
    """No exception may unwind into the supervisor's own frames, which these processes have inherited."""
    try:
        yield
    except BaseException as error:
        with contextlib.suppress(OSError):
            if isinstance(error, Unavailable):
                control.send(messages.NotOffered(error.reason, error.remedy))
            elif isinstance(error, OSError) and error.errno in _EXHAUSTED:
                control.send(messages.LaunchBroke(host.explain(error)))
            else:
                control.send(messages.LaunchBroke(traceback.format_exc()[-8000:]))
        processes.exit_now(EXIT_FAULT)
