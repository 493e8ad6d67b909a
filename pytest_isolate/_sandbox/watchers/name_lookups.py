"""Learning which name a resolver asks for, although it cannot reach its server.

A resolver connects before it sends its query. So its socket is exchanged for one that leads to us. We read
the query and close our end, and the resolver fails at once, as it does when its server is down.

musl's does not connect, ignores every error, and waits five seconds for an answer from the address that it
asked. So that address is changed to ours in its memory, and we answer that there is no such name.
"""

import contextlib
import functools
import re
import struct
from collections.abc import Callable, Iterable

from pytest_isolate._linux import addresses, host, libc
from pytest_isolate._linux.addresses import Internet
from pytest_isolate._linux.notifications import Call
from pytest_isolate._linux.unpatched import os, socket
from pytest_isolate._sandbox.broker.dispatch import Broker

DNS_PORT = 53
_HEADER_BYTES, _MAX_QUERY_BYTES = 12, 512
_MAX_WAITING = 128
_NO_SUCH_NAME = b"\x81\x83"  # the flags of an answer, in RFC 1035


class NameLookups:
    """Made by the supervisor. A resolver may ask for more addresses of the `known` names, to no harm."""

    def __init__(self, broker: Broker, known: Iterable[str]) -> None:
        self._broker = broker
        own_name = os.uname().nodename.lower()
        self._known = {"localhost", own_name, *known}
        rows = [line.split() for line in host.read_or("/etc/resolv.conf", "").lower().splitlines()]
        self._servers = {row[1] for row in rows if row[1:] and row[0] == "nameserver"}
        searched = [row[1:] for row in rows if row[1:] and row[0] in ("search", "domain")]
        self._domains = searched[-1] if searched else [own_name.partition(".")[2]]
        self._waiting: dict[socket.socket, socket.socket] = {}
        self._own_server: Internet | None = None

    def is_server(self, destination: Internet) -> bool:
        if destination == self._own_server:
            return True
        return destination.port == DNS_PORT and (destination.is_loopback or destination.host in self._servers)

    def name_in(self, query: bytes) -> str | None:
        """None unless it is worth telling. Servers look up their own address as they start, for one."""
        labels, position = [], _HEADER_BYTES
        while position < len(query) and (size := query[position]):
            labels.append(query[position + 1 : position + 1 + size].decode("ascii", "replace").lower())
            position += 1 + size
        name = ".".join(labels)
        if name in self._known or name.endswith(".arpa"):
            return None
        short = min(name.removesuffix(f".{domain.rstrip('.')}") for domain in self._domains)
        return short if short and short not in self._known else None

    def intercept(self, call: Call, on_name: Callable[[str], None]) -> None:
        """Leaves the caller's socket connected."""
        with contextlib.ExitStack() as closing:
            ours, theirs = (closing.enter_context(contextlib.closing(_on_loopback())) for _ in range(2))
            theirs.connect(ours.getsockname())
            ours.connect(theirs.getsockname())
            described = host.read(f"/proc/{call.pid}/fdinfo/{call.integer(0)}")
            flags = int(described.partition("flags:")[2].split()[0], 8)
            os.set_blocking(theirs.fileno(), not flags & os.O_NONBLOCK)
            call.replace_descriptor(call.integer(0), theirs.fileno(), bool(flags & os.O_CLOEXEC))
            closing.pop_all()
        self._waiting[ours] = theirs
        self._broker.when_readable(ours.fileno(), functools.partial(self._take_query, ours, on_name))
        if len(self._waiting) > _MAX_WAITING:
            self._hang_up(next(iter(self._waiting)))

    def divert_musl(self, call: Call) -> None:
        """For a sendto. Any other sender learns of the refusal from its error."""
        if call.integer(3) != socket.MSG_NOSIGNAL or not re.search(
            r"[-./]musl[-/]", host.read(f"/proc/{call.pid}/maps")
        ):
            return
        if self._own_server is None:
            server = _on_loopback()
            self._broker.when_readable(server.fileno(), functools.partial(_deny_name, server))
            self._own_server = Internet.of(*server.getsockname())
        ip, port = self._own_server
        pointer = call.arguments[4]
        is_v6 = struct.unpack("H", call.read(pointer, 2))[0] == socket.AF_INET6
        after_family = struct.pack("!H4x16s4x", port, ip) if is_v6 else struct.pack("!H4s", port, ip[-4:])
        libc.write_to_process(call.pid, pointer + 2, after_family)

    def is_diverted(self, call: Call) -> bool:
        return self._own_server is not None and addresses.destinations(call) == [self._own_server]

    def _take_query(self, ours: socket.socket, on_name: Callable[[str], None]) -> None:
        with contextlib.suppress(OSError):
            if name := self.name_in(ours.recv(_MAX_QUERY_BYTES, socket.MSG_DONTWAIT)):
                on_name(name)
        self._hang_up(ours)

    def _hang_up(self, ours: socket.socket) -> None:
        self._broker.stop_reading(ours.fileno())
        ours.close()
        with contextlib.closing(self._waiting.pop(ours)) as theirs, contextlib.suppress(OSError):
            theirs.send(b".", socket.MSG_DONTWAIT)  # it bounces, which wakes the resolver with an error


def _deny_name(server: socket.socket) -> None:
    with contextlib.suppress(OSError):
        query, resolver = server.recvfrom(_MAX_QUERY_BYTES, socket.MSG_DONTWAIT)
        server.sendto(query[:2] + _NO_SUCH_NAME + query[4:], socket.MSG_DONTWAIT, resolver)


def _on_loopback() -> socket.socket:
    made = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    made.bind(("127.0.0.1", 0))
    return made
