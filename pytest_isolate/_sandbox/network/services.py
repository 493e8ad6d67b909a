"""The allowed services, as this host finds them: their addresses, their sockets, and whether they are up."""

import contextlib
import errno
import functools
import stat
from collections.abc import Iterable, Iterator

from pytest_isolate._linux import descriptors, host, socket_table
from pytest_isolate._linux.addresses import Internet
from pytest_isolate._linux.unpatched import os, select, socket, time
from pytest_isolate._model.endpoints import LOCALHOST_ADDRESSES, Endpoint

HOSTS_FILE = "/etc/hosts"
NO_ANSWER = "it does not answer"
_PATIENCE_SECONDS = 1.0
_MAX_ADDRESSES_PER_NAME = 16
_ENGINE_SOCKETS = ("docker.sock", "podman.sock", "containerd.sock", "crio.sock")
_ENGINE_PORTS = (2375, 2376)


class Services:
    """Names are looked up once, here. Inside the walls they then have these addresses for the whole run."""

    def __init__(self, endpoints: Iterable[Endpoint]) -> None:
        self.endpoints = tuple(dict.fromkeys(endpoints))
        ips = {name: _look_up(name) for name in {one.host for one in self.endpoints if one.host}}
        self._addresses = {
            one: [Internet.of(ip, one.port) for ip in ips[one.host]] for one in self.endpoints if one.host
        }
        self.addresses = {address for found in self._addresses.values() for address in found}
        self.paths = [os.path.realpath(one.path) for one in self.endpoints if one.path]
        listed = host.read_or(HOSTS_FILE, "")
        known = {name for line in listed.lower().splitlines() for name in line.partition("#")[0].split()[1:]}
        added = [f"{ip} {name}" for name in sorted(ips.keys() - known) for ip in ips[name] if ip != name]
        # None if the host's own file serves.
        self.hosts_file = os.fsencode("\n".join([listed, *added, ""])) if added else None

    def has_socket(self, real_path: str) -> bool:
        return real_path in self.paths or real_path.rpartition("/")[0] in self.paths

    def at_address(self, address: Internet) -> list[Endpoint]:
        return [one for one, found in self._addresses.items() if address in found]

    def at_path(self, real_path: str) -> list[Endpoint]:
        named = zip((one for one in self.endpoints if one.path), self.paths, strict=True)
        return [one for one, path in named if path in (real_path, real_path.rpartition("/")[0])]

    def engines(self) -> list[Endpoint]:
        """Those that start containers, and so hand over the host."""
        return [
            one
            for one in self.endpoints
            if one.port in _ENGINE_PORTS
            or (
                one.path and any(path.endswith(_ENGINE_SOCKETS) for path in (one.path, *sockets_at(one.path)))
            )
        ]

    @functools.cached_property
    def refusals(self) -> dict[Internet, str]:
        """The addresses that took no connection when this was first asked, each with the reason."""
        return _probe(self.addresses)

    def probe_again(self) -> None:
        self.refusals = _probe(self.addresses)

    def outages(self) -> dict[Endpoint, str]:
        """The services that are down, each with the reason."""
        refusals = self.refusals
        down = {one: _probe_path(one.path) for one in self.endpoints if one.path}
        for one, found in self._addresses.items():
            if all(address in refusals for address in found):
                down[one] = refusals[found[0]] if found else "its name does not resolve"
        return {one: why for one, why in down.items() if why}

    def is_connected(self, descriptor: int) -> bool:
        peer = descriptors.peer(descriptor)
        if isinstance(peer, tuple):
            return isinstance(peer[0], str) and Internet.of(*peer[:2]) in self.addresses
        return isinstance(peer, str) and peer.startswith("/") and self.has_socket(os.path.realpath(peer))


def describe_outages(services: Services) -> list[str]:
    return [f"the allowed service {one} is down: {why}" for one, why in services.outages().items()]


def _look_up(name: str) -> list[str]:
    if name == "localhost":
        return [*LOCALHOST_ADDRESSES]
    try:
        found = socket.getaddrinfo(name.encode(), None, socket.AF_UNSPEC, socket.SOCK_STREAM)
    except OSError:
        return []
    ips = (Internet.of(str(address[0]), 0).as_destination().host for *_, address in found)
    return [ip for ip in dict.fromkeys(ips) if not ip.startswith("fe80:")][:_MAX_ADDRESSES_PER_NAME]


def sockets_at(path: str) -> Iterator[str]:
    """The real path of the socket, or of each that lies directly in the folder."""
    real = os.path.realpath(path)
    try:
        candidates = [f"{real}/{name}" for name in os.listdir(real)]
    except OSError:
        candidates = [real]
    for candidate in candidates:
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.lstat(candidate).st_mode):
                yield candidate


def _probe_path(path: str) -> str:
    why = "no socket is there"
    for found in sockets_at(path):
        with contextlib.closing(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)) as client:
            # A live stream socket objects to our type, and so never sees a connection.
            if host.is_linux():
                file = os.open(found, os.O_PATH)
                code = client.connect_ex(f"/proc/self/fd/{file}")
                os.close(file)
            else:
                code = client.connect_ex(found)
        if code in (0, errno.EPROTOTYPE, errno.EPERM):
            return ""
        why = os.strerror(code)
    return why


def is_seen_listening(address: Internet) -> bool:
    """Where this holds, a server need not be bothered with an empty connection."""
    return address.is_loopback and socket_table.has_listener(address)


def dial(address: Internet) -> socket.socket:
    """Starts to connect. The socket becomes writable when that has worked or failed."""
    client = socket.socket(address.family)
    client.setblocking(False)
    code = client.connect_ex((address.host, address.port))
    if code not in (0, errno.EINPROGRESS):
        client.close()
        raise OSError(code, os.strerror(code))
    return client


def _probe(addresses: Iterable[Internet]) -> dict[Internet, str]:
    refusals, waiting, poller = {}, {}, select.poll()
    with contextlib.ExitStack() as closing:
        for address in addresses:
            try:
                if not is_seen_listening(address):
                    client = closing.enter_context(contextlib.closing(dial(address)))
                    waiting[client.fileno()] = address, client
                    poller.register(client, select.POLLOUT)
            except OSError as error:
                refusals[address] = host.explain(error)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while waiting and (ready := poller.poll(max(0, deadline - time.monotonic()) * 1000)):
            for descriptor, _ in ready:
                poller.unregister(descriptor)
                address, client = waiting.pop(descriptor)
                if code := client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    refusals[address] = os.strerror(code)
    return refusals | {address: NO_ANSWER for address, _ in waiting.values()}
