"""Allowed services inside namespaces: listeners for the relay, mounted sockets, and a hosts file."""

import array
import contextlib
import errno
from collections.abc import Iterator

from pytest_isolate._linux import interfaces, libc, paths
from pytest_isolate._linux.addresses import Internet
from pytest_isolate._linux.unpatched import os, socket
from pytest_isolate._sandbox.files.layout import Access, Layout
from pytest_isolate._sandbox.network.services import HOSTS_FILE, NO_ANSWER, Services, sockets_at

MAX_LISTENERS_PER_MESSAGE = 200
BACKLOG = 4096
_BESIDE_SOCKETS = (".lock", ".pid")
_IPV6_IS_OFF = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL, errno.EACCES, errno.ENOTSUP)


class ServiceMounts:
    """Made by the supervisor. `building` runs in init."""

    def __init__(self, services: Services, layout: Layout, scratch: str) -> None:
        self._services, self._scratch = services, scratch
        self._refusals = services.refusals
        _show_sockets(services, layout)

    @contextlib.contextmanager
    def building(self) -> Iterator[int]:
        """Around the building of the view. Gives a socket from which the listeners can be received."""
        with _covering_hosts_file(self._services, self._scratch):
            yield _make_listeners(self._services, self._refusals)


def _show_sockets(services: Services, layout: Layout) -> None:
    """A folder of nothing but sockets is shown whole, so that their server may restart."""
    for given in (one.path for one in services.endpoints if one.path):
        real, sockets = os.path.realpath(given), list(sockets_at(given))
        shown = [real] if real not in layout.places and _holds_only(real, sockets) else sockets
        layout.links |= paths.symlinks_on_the_way(given)
        layout.places |= {path: Access.READ for path in shown if layout.access(path) is not Access.WRITE}
        layout.revealed += sockets


def _holds_only(folder: str, sockets: list[str]) -> bool:
    try:
        names = os.listdir(folder)
    except OSError:
        return False
    return all(f"{folder}/{name}" in sockets or name.endswith(_BESIDE_SOCKETS) for name in names)


@contextlib.contextmanager
def _covering_hosts_file(services: Services, scratch: str) -> Iterator[None]:
    """The source is taken first, as the view puts the scratch folder out of sight."""
    if services.hosts_file is None:
        yield
        return
    file = os.open(f"{scratch}/hosts", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
    os.write(file, services.hosts_file)
    os.close(file)
    tree = libc.clone_mounts(f"{scratch}/hosts")
    libc.restrict_mounts(tree, libc.MOUNT_ATTR_RDONLY)
    yield
    libc.attach_mounts(tree, os.path.realpath(HOSTS_FILE))
    os.close(tree)


def _make_listeners(services: Services, refusals: dict[Internet, str]) -> int:
    sender, receiver = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listeners = []
    for address in services.addresses:
        try:
            listeners.append(_listener(address, refusals.get(address, NO_ANSWER) == NO_ANSWER).detach())
        except OSError as error:
            if address.is_v4 or error.errno not in _IPV6_IS_OFF:
                raise
    for start in range(0, len(listeners), MAX_LISTENERS_PER_MESSAGE):
        rights = array.array("i", listeners[start : start + MAX_LISTENERS_PER_MESSAGE])
        sender.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)])
    for listener in listeners:
        os.close(listener)
    sender.close()
    return receiver.detach()


def _listener(address: Internet, is_up: bool) -> socket.socket:
    if not address.is_loopback:
        interfaces.add_to_loopback(address)
    listener = socket.socket(address.family)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind((address.host, address.port))
    if is_up:
        listener.listen(BACKLOG)
    return listener
