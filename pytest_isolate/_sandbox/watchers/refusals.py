"""Logging the connections and name lookups that the walls refuse."""

import contextlib
import functools
import stat
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from pytest_isolate._linux import addresses, host, socket_table
from pytest_isolate._linux.addresses import Address, Internet, SocketFile
from pytest_isolate._linux.notifications import Call
from pytest_isolate._linux.seccomp import WatchedCall, differs
from pytest_isolate._linux.unpatched import os, socket
from pytest_isolate._protocol.touch_log import Refused
from pytest_isolate._sandbox.broker.dispatch import Answer, Broker
from pytest_isolate._sandbox.broker.recorder import TouchRecorder
from pytest_isolate._sandbox.watchers.name_lookups import NameLookups

if TYPE_CHECKING:
    from pytest_isolate._sandbox.network.services import Services

# The C library tries these by itself, and does without them.
_OPTIONAL_SOCKETS = ("/run/nscd/", "/var/run/nscd/", "/run/systemd/", "/var/lib/sss/", "/dev/log")
_MAX_QUERY_BYTES = 512


class Refusals:
    """`host_sockets` is the table of the host's network."""

    def __init__(self, broker: Broker, recorder: TouchRecorder, services: "Services | None") -> None:
        allowed_names = [one.host for one in services.endpoints] if services else []
        self._recorder, self.lookups = recorder, NameLookups(broker, allowed_names)
        self.host_sockets = socket_table.SocketTable()
        self._allowed = services.addresses if services else set()
        self._hosts_file = services.hosts_file if services else None

    def note(self, call: Call, destination: Address) -> Answer:
        """For a call that cannot get through. An answer stands in for the refusal."""
        with contextlib.suppress(OSError):
            if isinstance(destination, SocketFile):
                if not (path := _absolute(call, destination)).startswith(_OPTIONAL_SOCKETS):
                    self._log(call, path, "service")
            elif isinstance(destination, Internet):
                return self._note_port(call, destination.as_destination())
        return None

    def note_closed(self, call: Call, destination: Address) -> None:
        if isinstance(destination, Internet):
            self._log(call, _text(destination.as_destination()), "closed")
        elif isinstance(destination, SocketFile):
            self._log(call, _absolute(call, destination), "closed")

    def _note_port(self, call: Call, destination: Internet) -> Answer:
        protocol = addresses.protocol_of(call)
        if protocol == socket.IPPROTO_UDP and self.lookups.is_server(destination):
            return self._note_lookup(call)
        if protocol is None or not destination.port:
            return None
        if protocol == socket.IPPROTO_UDP and call.name == "connect" and self._is_being_sorted(destination):
            return None
        # Tests poll their own servers as these start, so a closed port on loopback says nothing.
        if not destination.is_loopback or socket_table.receivers(protocol, destination, self.host_sockets):
            self._log(call, _text(destination), "service" if protocol == socket.IPPROTO_TCP else "datagram")
        return None

    def _is_being_sorted(self, destination: Internet) -> bool:
        """To rank a name's addresses, getaddrinfo connects a UDP socket to each. It sends nothing."""
        if destination.is_loopback:
            return destination in self._allowed
        return destination.ip in _sharing_a_name(self._hosts_file)

    def _note_lookup(self, call: Call) -> Answer:
        if call.name == "connect":
            self.lookups.intercept(call, lambda name: self._log(call, name, "lookup"))
            return 0
        if call.name == "sendto":
            query = call.read(call.arguments[1], min(call.arguments[2], _MAX_QUERY_BYTES))
            if name := self.lookups.name_in(query):
                self._log(call, name, "lookup")
            self.lookups.divert_musl(call)
        return None

    def _log(self, call: Call, target: str, kind: Literal["service", "datagram", "lookup", "closed"]) -> None:
        if (owner := self._recorder.owner_if_new(call, (target, kind))) is not None:
            self._recorder.append(Refused(owner, target, kind))


class NamespaceRefusals:
    """A handler for a network namespace. There the kernel refuses, so this foresees what it will."""

    watches = (WatchedCall("connect"), WatchedCall("sendto", differs(4, 0)))

    def __init__(self, refusals: Refusals, allowed: set[Internet]) -> None:
        self._refusals, self._allowed = refusals, allowed
        self._network = ""
        self._host_paths = {*map(os.path.realpath, (*host.socket_paths(), *_named_like_sockets("/run")))}

    def answer(self, call: Call) -> Answer:
        with contextlib.suppress(OSError):
            for destination in addresses.destinations(call):
                if self._is_out_of_reach(call, destination):
                    return self._refusals.note(call, destination)
        return None

    def _is_out_of_reach(self, call: Call, destination: Address) -> bool:
        if isinstance(destination, SocketFile):
            path = _absolute(call, destination)
            return not _is_socket(path) and os.path.realpath(path) in self._host_paths
        if not isinstance(destination, Internet):
            return False
        destination, protocol = destination.as_destination(), addresses.protocol_of(call)
        if protocol is None or (protocol == socket.IPPROTO_TCP and destination in self._allowed):
            return False
        if destination.is_loopback and socket_table.receivers(protocol, destination):
            return False
        # A test may have built a network of its own.
        self._network = self._network or os.readlink("/proc/self/ns/net")
        return os.readlink(f"/proc/{call.pid}/ns/net") == self._network


@functools.cache
def _sharing_a_name(own_hosts_file: bytes | None) -> set[bytes]:
    """The IP addresses of the names that have several. Inside the walls no other name resolves."""
    hosts_file = os.fsdecode(own_hosts_file) if own_hosts_file else host.read_or("/etc/hosts", "")
    by_name: dict[str, list[str]] = {}
    for row in (line.partition("#")[0].split() for line in hosts_file.lower().splitlines()):
        for name in row[1:]:
            by_name.setdefault(name, []).append(row[0])
    found = set()
    for ip in {ip for ips in by_name.values() if len(ips) > 1 for ip in ips}:
        with contextlib.suppress(OSError, ValueError):
            found.add(Internet.of(ip, 0).ip)
    return found


def _text(address: Internet) -> str:
    return f"{address.host}:{address.port}" if address.is_v4 else f"[{address.host}]:{address.port}"


def _absolute(call: Call, file: SocketFile) -> str:
    return os.path.normpath(os.path.join(os.readlink(f"/proc/{call.pid}/cwd"), file.path))


def _is_socket(path: str) -> bool:
    try:
        return stat.S_ISSOCK(os.stat(path).st_mode)
    except OSError:
        return False


def _named_like_sockets(top: str) -> Iterator[str]:
    """A socket that was mounted into a container is in no table there."""
    for outer in _names_in(top):
        if outer.endswith(".sock"):
            yield f"{top}/{outer}"
        for inner in _names_in(f"{top}/{outer}"):
            if inner.endswith(".sock") or inner.startswith(".s."):
                yield f"{top}/{outer}/{inner}"


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
