"""The services of the host's world that tests may reach, as people name them."""

import ipaddress
import os
import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from pytest_isolate._model.errors import BadValue

LOCALHOST_ADDRESSES = ("127.0.0.1", "::1")
_MAX_CHARACTERS = 4096
_FORMS = (
    "expected one service: a port (5432), a host and port (localhost:5432, db:5432, [::1]:6379), a URL"
    " (postgresql://db/app), or the path of a Unix socket or its folder (/run/postgresql)"
)
_DEFAULT_PORTS = {
    **dict.fromkeys(("http", "ws"), 80),
    **dict.fromkeys(("https", "wss"), 443),
    **dict.fromkeys(("postgres", "postgresql", "postgis", "pgsql", "psql"), 5432),
    **dict.fromkeys(("redis", "rediss", "valkey", "valkeys"), 6379),
    **dict.fromkeys(("mysql", "mariadb"), 3306),
    "amqp": 5672,
    "amqps": 5671,
    "ldap": 389,
    "ldaps": 636,
    "mqtt": 1883,
    "mqtts": 8883,
    "memcached": 11211,
    "mongodb": 27017,
    "mssql": 1433,
    "nats": 4222,
    "smtp": 25,
    "ssh": 22,
}
_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*(?!\d+\.?$)[a-z0-9_-]{1,63}\.?")


class Endpoint(NamedTuple):
    """A TCP port, or with `path` a Unix socket or the sockets in a folder. As text it parses to itself."""

    host: str = ""
    port: int = 0
    path: str = ""

    def __str__(self) -> str:
        return self.path or (f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}")

    def is_within(self, allowed: Iterable["Endpoint"]) -> bool:
        if self.path:
            return any(other.path in (self.path, os.path.dirname(self.path)) for other in allowed)
        hosts = {self.host, *(LOCALHOST_ADDRESSES if self.host == "localhost" else ())}
        hosts |= {"localhost"} if self.host in LOCALHOST_ADDRESSES else set()
        return any(other.host in hosts and other.port == self.port for other in allowed)


def parse_all(texts: Iterable[str], origin: str, base: str) -> tuple[Endpoint, ...]:
    parsed = []
    for text in texts:
        try:
            parsed.append(parse(text, base))
        except BadValue as error:
            raise BadValue(f"invalid value {without_password(text)[:200]!r} for {origin}: {error}") from None
    return tuple(parsed)


def parse(text: str, base: str) -> Endpoint:
    """A relative path starts from `base`. No error quotes the text, which may hold a password."""
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1].strip()
    if not text.isprintable() or len(text) > _MAX_CHARACTERS:
        raise BadValue(_FORMS)
    try:
        if text.startswith(("/", "./", "../", "~")) or (text.endswith(".sock") and ":" not in text):
            return _socket_path(text, base)
        if "://" in text or text.lower().startswith("unix:/"):
            return _url(text, base)
        host, _, port = text.rpartition(":")
        is_bracketed = host.startswith("[") and host.endswith("]")
        if ":" in host and not is_bracketed:
            raise BadValue(_FORMS)
        return _tcp(host[1:-1] if is_bracketed else host, port.strip())
    except BadValue:
        raise
    except ValueError:
        raise BadValue(_FORMS) from None


def _socket_path(text: str, base: str) -> Endpoint:
    path = os.path.normpath(os.path.join(base, os.path.expanduser(text)))
    if path == "/" or path.startswith("//"):
        raise BadValue(_FORMS)
    return Endpoint(path=path)


def _tcp(host: str, port: str) -> Endpoint:
    if not re.fullmatch("[0-9]{1,5}", port) or not 0 < int(port) < 2**16:
        raise BadValue(_FORMS)
    host = host.strip().lower()
    try:
        address = ipaddress.ip_address(host or "::")
    except ValueError:
        host = host.encode("idna").decode()
        if not _NAME.fullmatch(host) or len(host) > 253:
            raise BadValue(_FORMS) from None
        return Endpoint(host, int(port))
    address = getattr(address, "ipv4_mapped", None) or address
    if address.is_multicast or "%" in host or (address.version == 6 and address.is_link_local):
        raise BadValue(_FORMS)
    # `docker ps` shows a published port on 0.0.0.0.
    return Endpoint("localhost" if address.is_unspecified else str(address), int(port))


def _url(text: str, base: str) -> Endpoint:
    url = urlsplit(text.removeprefix("jdbc:"))
    schemes, query = url.scheme.split("+"), parse_qs(url.query)
    if ":" in url.netloc and "@" in url.path + url.query + url.fragment:
        raise BadValue(f"the host is unclear; percent-encode the password, or leave it out; {_FORMS}")
    if not url.scheme or {"udp", "srv"} & {*schemes}:
        raise BadValue(_FORMS)
    # libpq takes the host and port from the query too, and a host may be a socket's folder.
    in_netloc = unquote(url.netloc.rpartition("@")[2])
    in_netloc = in_netloc.removesuffix(f":{url.port}") if in_netloc.startswith("/") else url.hostname or ""
    is_web = schemes[0] in ("http", "https", "ws", "wss")
    settings = {} if is_web else {name: values[-1] for name, values in query.items()}
    host = settings.get("unix_socket") or settings.get("host") or in_netloc
    if host.startswith("/"):
        return _socket_path(host, base)
    if not host and {"unix", "socket"} & {*schemes}:
        return _socket_path(unquote(url.path) or "/", base)
    port = settings.get("port") or (_DEFAULT_PORTS.get(schemes[0]) if url.port is None else url.port)
    if not host or port is None:
        raise BadValue(f"the URL names no {'port' if host else 'host'}; {_FORMS}")
    return _tcp(host, str(port))


def without_password(text: str) -> str:
    """For showing text that did not parse, so it hides more than it may need to."""
    if len(text) >= _MAX_CHARACTERS:
        return "..."
    scheme = re.match(r"\W*[\w+.:-]+://", text) if "@" in text else None
    if "@" in text:
        text = f"{scheme[0] if scheme else ''}***@{text.rpartition('@')[2]}"
    elif "://" in text:  # a URL that was cut off within its password
        text = re.sub(r"(://[^:/\[]*:)(?!\d+(?:[/?,]|$)).*", r"\1***", text, flags=re.S)
    return re.sub(r"(?is)(\?|password|pwd).*", r"\1***", text)
