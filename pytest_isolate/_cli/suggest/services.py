"""Which of a suite's connections went to services that it did not start itself."""

import contextlib
import functools
import ipaddress
import os
import socket
from typing import NamedTuple

import psutil

from pytest_isolate._cli.suggest.block import SuggestedSetting, SurveyFindings, Value
from pytest_isolate._linux import host, socket_table
from pytest_isolate._model import endpoints
from pytest_isolate._model.endpoints import Endpoint
from pytest_isolate._model.errors import BadValue
from pytest_isolate._protocol import survey_log as log

# The C library tries these by itself, and does without them.
_SYSTEM_SOCKETS = ("/run/nscd/", "/run/systemd/", "/var/lib/sss/", "/run/avahi-daemon/", "/dev/log")
_ENGINES = ("docker", "podman", "containerd", "crio")
_DNS_PORT = 53


class Host(NamedTuple):
    """What was there before the run."""

    started_ns: int
    ports: set[int]
    addresses: set[str]

    @classmethod
    def now(cls, started_ns: int) -> "Host":
        listeners = socket_table.bound(socket.IPPROTO_TCP) if host.is_linux() else []
        own = {one.address for found in psutil.net_if_addrs().values() for one in found}
        return cls(started_ns, {one.address.port for one in listeners}, own)


def setting(findings: SurveyFindings, before: Host) -> SuggestedSetting:
    values: dict[str, Value] = {}
    works: dict[int, log.Work] = {}
    names = _names_in_variables(findings)
    for entry in findings.entries:
        if isinstance(entry, log.Working):
            works[entry.pid] = entry.work
        elif isinstance(entry, log.LookedUp):
            names[entry.port] = [entry.host, *(one for one in names.get(entry.port, ()) if one != entry.host)]
        elif isinstance(entry, log.Connected):
            # What no work is known for is the supervisor's.
            work = next((works[pid] for pid in entry.pids if pid in works), None)
            found = _service(entry, names, before) if entry.port else _socket(entry.address, before)
            if work and found:
                values.setdefault(found[0], Value(found[0], findings.who(work), found[1]))
    return SuggestedSetting("allow", sorted(values.values()))


def _socket(path: str, before: Host) -> tuple[str, str] | None:
    with contextlib.suppress(OSError, ValueError):
        is_old = os.stat(path).st_ctime_ns < before.started_ns
        if is_old and not os.path.realpath(path).startswith(_SYSTEM_SOCKETS):
            is_engine = os.path.basename(path).startswith(_ENGINES)
            return os.path.normpath(path), "a container engine's socket opens the whole host" * is_engine
    return None


def _service(entry: log.Connected, names: dict[int, list[str]], before: Host) -> tuple[str, str] | None:
    candidates, port = names.get(entry.port, []), entry.port
    try:
        address = ipaddress.ip_address(entry.address or "0.0.0.0")
    except ValueError:  # Python's connect() takes a name too
        candidates = [entry.address]
        if not (resolved := _addresses_of(entry.address)):
            return None
        address = ipaddress.ip_address(min(resolved))
        names[port] = [entry.address, *names.get(port, ())]
    is_loopback = address.is_loopback or address.is_unspecified
    is_local = is_loopback or str(address) in before.addresses
    if (is_local and port not in before.ports) or port == _DNS_PORT:
        return None
    named = [name for name in candidates if name and not _is_address(name)]
    name = next((name for name in named if str(address) in _addresses_of(name)), None)
    # A large site answers each lookup with other addresses.
    if name is None and not is_local and str(address) not in candidates:
        name = next((name for name in named if name != "localhost"), None)
    if name is None and (address.is_unspecified or str(address) in endpoints.LOCALHOST_ADDRESSES):
        name = "localhost"
    doubt = "an internet host" if address.is_global else "" if is_local else "another machine"
    return str(Endpoint((name or str(address)).lower(), port)), doubt


def _is_address(text: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(text))
    return False


@functools.cache
def _addresses_of(name: str) -> frozenset[str]:
    with contextlib.suppress(OSError, ValueError):
        return frozenset(str(found[4][0]) for found in socket.getaddrinfo(name, None))
    return frozenset()


def _names_in_variables(findings: SurveyFindings) -> dict[int, list[str]]:
    """A C library's lookups are not seen, but it usually got the name from a URL."""
    names: dict[int, list[str]] = {}
    for entry in findings.of(log.ReadVariable):
        with contextlib.suppress(BadValue):
            endpoint = endpoints.parse(os.environ.get(entry.name, ""), "/")
            names.setdefault(endpoint.port, []).append(endpoint.host)
    return names
