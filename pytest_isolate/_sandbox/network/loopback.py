"""A private loopback without a network namespace: the sandbox reaches its own sockets and no others.

The broker makes each internet socket and ties it to the loopback device, which cannot be undone without
a capability. So even a caller that changes an address after we have read it stays on this machine.
Where a service on another machine is allowed, a TCP socket is tied once it is used for anything else.
"""

import contextlib
import errno
import stat
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pytest_isolate._linux import addresses, libc, paths, socket_table
from pytest_isolate._linux.addresses import Abstract, Address, Internet, SocketFile
from pytest_isolate._linux.notifications import Call
from pytest_isolate._linux.seccomp import SOCKET_TYPE_MASK, WatchedCall, differs
from pytest_isolate._linux.unpatched import os, socket
from pytest_isolate._sandbox.broker.dispatch import Answer, Descriptor

if TYPE_CHECKING:
    from pytest_isolate._sandbox.network.services import Services
    from pytest_isolate._sandbox.watchers.refusals import Refusals

_NETLINK_ROUTE, _NETLINK_SOCK_DIAG = 0, 4
MSG_FASTOPEN = 0x20000000
_RENAMING = ("rename", "renameat", "renameat2", "link", "linkat")
_DNS_PORT, _FIRST_UNPRIVILEGED_PORT = 53, 1024
_REMEMBERED_SOCKETS, _UNDECIDED_SOCKETS = 50_000, 256


class Loopback:
    """A handler. Unix sockets at or beneath `open_paths` may be reached, whoever made them."""

    def __init__(
        self, open_paths: Sequence[str], refusals: "Refusals", services: "Services | None" = None
    ) -> None:
        self._refusals = refusals
        self._open_paths, self._services = open_paths, services
        self._allowed = services.addresses if services else set()
        self._has_remote = not all(address.is_loopback for address in self._allowed)
        self._own_inodes: dict[int, bool] = {}  # oldest first, with whether each is tied to loopback
        self._undecided: dict[int, socket.socket] = {}
        self._own_abstract: set[int] = set()
        self._own_files: set[libc.Identity] = set()
        self._binding: dict[int, str] = {}  # by thread, the path at which the kernel is making a socket
        self.watches = (
            WatchedCall("socket", differs(0, socket.AF_UNIX)),
            WatchedCall("socketpair", differs(0, socket.AF_UNIX)),
            WatchedCall("sendto", differs(4, 0)),
            *map(WatchedCall, ("bind", "connect", "sendmsg", "sendmmsg", "listen", *_RENAMING)),
        )

    def answer(self, call: Call) -> Answer:
        self._identify_new_files(call)
        if call.name in _RENAMING:
            return None
        if call.name in ("socket", "socketpair"):
            return self._make(call)
        if call.name in ("bind", "listen"):
            self._note_binding(call)
            return None
        for destination in addresses.destinations(call):
            if code := self._objection(call, destination):
                return self._refuse(call, destination, code)
        return None

    def _refuse(self, call: Call, destination: Address, code: int) -> Answer:
        is_no_socket = isinstance(destination, SocketFile) and code != errno.EACCES
        stand_in = None if is_no_socket else self._refusals.note(call, destination)
        if stand_in is not None or self._refusals.lookups.is_diverted(call):
            return stand_in
        return _fail_or_drop(call, destination, code)

    def _make(self, call: Call) -> Answer:
        family, kind, protocol = map(call.integer, range(3))
        # The two netlink protocols only list interfaces and sockets, as /proc/net does.
        if family == socket.AF_UNIX or (
            family == socket.AF_NETLINK and protocol in (_NETLINK_ROUTE, _NETLINK_SOCK_DIAG)
        ):
            return None
        usual = {socket.SOCK_STREAM: socket.IPPROTO_TCP, socket.SOCK_DGRAM: socket.IPPROTO_UDP}
        if family not in (socket.AF_INET, socket.AF_INET6) or kind & SOCKET_TYPE_MASK not in usual:
            raise OSError(errno.EPERM, "only TCP and UDP stay on loopback")
        if protocol not in (0, usual[kind & SOCKET_TYPE_MASK]):
            raise OSError(errno.EPROTONOSUPPORT, "only TCP and UDP stay on loopback")
        if call.name == "socketpair":
            return None  # the kernel has none for these families
        made = socket.socket(family, kind, protocol)
        inode = os.fstat(made.fileno()).st_ino
        self._remember(inode)
        number = os.dup(made.fileno())
        self._undecided[inode] = made
        if not self._has_remote or kind & SOCKET_TYPE_MASK == socket.SOCK_DGRAM:
            self._decide(inode, stays=True)
        elif len(self._undecided) > _UNDECIDED_SOCKETS:
            self._decide(next(iter(self._undecided)), stays=True)
        return Descriptor(number, bool(kind & socket.SOCK_CLOEXEC))

    def _decide(self, inode: int, stays: bool) -> None:
        """Let go of our copy of a new socket, or it would stay open after its owner has closed it."""
        if made := self._undecided.pop(inode, None):
            self._own_inodes[inode] = stays
            if stays:
                made.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
            made.close()

    def _remember(self, inode: int) -> None:
        self._own_inodes[inode] = True
        if len(self._own_inodes) > 2 * _REMEMBERED_SOCKETS:
            waiting = [*socket_table.bound(socket.IPPROTO_TCP), *socket_table.bound(socket.IPPROTO_UDP)]
            kept = {entry.inode for entry in waiting}.union(list(self._own_inodes)[-_REMEMBERED_SOCKETS:])
            self._own_inodes = {one: is_tied for one, is_tied in self._own_inodes.items() if one in kept}

    def _note_binding(self, call: Call) -> None:
        if self._has_remote:
            self._decide(inode := addresses.descriptor_status(call).st_ino, stays=True)
            if not self._own_inodes.get(inode, True):
                raise OSError(errno.EINVAL, "a socket that has dialled a service cannot serve")
        address = addresses.read(call, call.arguments[1], call.arguments[2]) if call.name == "bind" else None
        if isinstance(address, Abstract):
            self._own_abstract.add(addresses.descriptor_status(call).st_ino)
        elif isinstance(address, SocketFile):
            path = addresses.real_path(call, address.path, follow=False)
            try:
                os.lstat(path)
            except FileNotFoundError:  # otherwise the call is going to fail
                self._binding[call.pid] = path

    def _identify_new_files(self, call: Call) -> None:
        """A name would not do: a test may move its socket, and a host's server may take the name later."""
        for thread, path in list(self._binding.items()):
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK((status := libc.file_status(path)).mode):
                    self._own_files.add(status.identity)
                    del self._binding[thread]
        self._binding.pop(call.pid, None)  # its bind is over, and has failed

    def _objection(self, call: Call, destination: Address) -> int:
        """An error number, or 0."""
        if isinstance(destination, Internet):
            return self._objection_to_port(call, destination.as_destination())
        if isinstance(destination, Abstract):
            is_ours = self._own_abstract.intersection(socket_table.abstract_sockets(destination.name))
            return 0 if is_ours else errno.ECONNREFUSED
        path = addresses.real_path(call, destination.path)
        if paths.is_within_any(path, self._open_paths) or libc.file_status(path).identity in self._own_files:
            return 0
        if self._services and self._services.has_socket(path):
            return 0
        return errno.EACCES if stat.S_ISSOCK(os.stat(path).st_mode) else errno.ECONNREFUSED

    def _objection_to_port(self, call: Call, destination: Internet) -> int:
        protocol = addresses.protocol_of(call)
        if protocol is None or (protocol == socket.IPPROTO_TCP and not opens_connection(call)):
            return 0  # the kernel ignores the address, or refuses it
        is_allowed = protocol == socket.IPPROTO_TCP and destination in self._allowed
        if self._has_remote and (is_allowed or destination.is_loopback):
            self._decide(inode := addresses.descriptor_status(call).st_ino, stays=destination.is_loopback)
            is_allowed &= destination.is_loopback or not self._own_inodes.get(inode)
        if is_allowed:
            return 0
        if not destination.is_loopback:
            return errno.ENETUNREACH
        if destination.port and (receivers := socket_table.receivers(protocol, destination)):
            return 0 if all(inode in self._own_inodes for inode in receivers) else errno.ECONNREFUSED
        # A firewall may forward a port on which nobody listens. That is how Docker's resolver is reached.
        is_often_forwarded = destination.port == _DNS_PORT or (
            protocol == socket.IPPROTO_TCP and destination.port < _FIRST_UNPRIVILEGED_PORT
        )
        return errno.ECONNREFUSED if is_often_forwarded else 0


def _fail_or_drop(call: Call, destination: Address, code: int) -> int:
    """As in a namespace, a datagram for a closed port is just lost."""
    is_lost = code == errno.ECONNREFUSED and isinstance(destination, Internet) and not opens_connection(call)
    if is_lost and call.name == "sendto":
        return call.arguments[2]
    if is_lost and call.name == "sendmsg":
        pair = struct.Struct("=QQ" if call.word_size == 8 else "=II")
        vector, count = pair.unpack(call.read(call.arguments[1] + pair.size, pair.size))
        return sum(size for _, size in pair.iter_unpack(call.read(vector, min(count, 1024) * pair.size)))
    raise OSError(code, "it is outside the sandbox")


def opens_connection(call: Call) -> bool:
    return call.name == "connect" or bool(call.arguments[2 if call.name == "sendmsg" else 3] & MSG_FASTOPEN)
