"""The broker's part in allowed services: their names, and closing them to a test with `network=False`."""

import contextlib
import errno
import resource

from pytest_isolate._linux import addresses, descriptors, libc, seccomp
from pytest_isolate._linux.addresses import Abstract, Address, Internet, SocketFile
from pytest_isolate._linux.notifications import Call
from pytest_isolate._linux.seccomp import WatchedCall, bits, differs
from pytest_isolate._linux.unpatched import os, socket
from pytest_isolate._model import endpoints
from pytest_isolate._sandbox.broker.dispatch import Answer, Descriptor
from pytest_isolate._sandbox.network.loopback import MSG_FASTOPEN
from pytest_isolate._sandbox.network.services import HOSTS_FILE, Services
from pytest_isolate._sandbox.watchers.refusals import Refusals

# A process gives up the services by lowering this limit, which its descendants inherit and cannot raise.
# It matters only to real-time tasks.
_MARK = 15  # RLIMIT_RTTIME
# The broker answers a marked process that connects here with an error that the kernel never gives.
_CHECK_NAME, _CHECK_ANSWER = b"pytest-isolate: are the services closed?", errno.ENOLINK
_NOT_FOR_READING = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC | os.O_DIRECTORY | os.O_PATH


class ClosedServices:
    """A handler, for the processes that have called `close_services`."""

    # TCP Fast Open connects by sending.
    watches = (
        WatchedCall("connect"),
        WatchedCall("sendto", differs(4, 0)),
        WatchedCall("sendmsg", bits(2, MSG_FASTOPEN, MSG_FASTOPEN)),
        WatchedCall("sendmmsg", bits(3, MSG_FASTOPEN, MSG_FASTOPEN)),
    )

    def __init__(self, services: Services, refusals: Refusals) -> None:
        self._services, self._refusals = services, refusals
        self._unmarked = resource.getrlimit(_MARK)[1]

    def answer(self, call: Call) -> None:
        if resource.prlimit(call.pid, _MARK)[1] == self._unmarked:
            return
        for to in addresses.destinations(call):
            if to == Abstract(_CHECK_NAME):
                raise OSError(_CHECK_ANSWER, "they are")
            if self._is_service(call, to):
                self._refusals.note_closed(call, to)
                raise OSError(errno.EPERM, "this test has network=False")

    def _is_service(self, call: Call, to: Address) -> bool:
        if isinstance(to, Internet):
            return (
                to.as_destination() in self._services.addresses
                and addresses.protocol_of(call) == socket.IPPROTO_TCP
            )
        return isinstance(to, SocketFile) and self._services.has_socket(addresses.real_path(call, to.path))


def close_services(allowed: tuple[str, ...]) -> None:
    """For this process and its descendants. With no broker to tell addresses apart, all sockets go."""
    services = Services(endpoints.parse(text, "/") for text in allowed)
    descriptors.disconnect(list(filter(services.is_connected, descriptors.listing())))
    with contextlib.suppress(OSError, ValueError):
        ceiling = resource.getrlimit(_MARK)[1]
        mark = 2**62 if ceiling == resource.RLIM_INFINITY else max(0, ceiling - 1)
        resource.setrlimit(_MARK, (mark, mark))
        with contextlib.closing(socket.socket(socket.AF_UNIX)) as check:
            if check.connect_ex(b"\0" + _CHECK_NAME) == _CHECK_ANSWER:
                return
    rules = seccomp.Filter()
    rules.deny_network()
    rules.enforce()


class HostsFile:
    """A handler that stands in for a mount over /etc/hosts."""

    watches = (
        WatchedCall("open", bits(1, _NOT_FOR_READING, 0)),
        WatchedCall("openat", bits(2, _NOT_FOR_READING, 0)),
    )

    def __init__(self, content: bytes) -> None:
        self._content = content

    def answer(self, call: Call) -> Answer:
        path, flags = call.arguments[:2] if call.name == "open" else call.arguments[1:3]
        if flags & _NOT_FOR_READING or call.read_path(path) != HOSTS_FILE:
            return None
        file = libc.memory_file("hosts")
        os.pwrite(file, self._content, 0)
        return Descriptor(file, bool(flags & os.O_CLOEXEC))
