"""The line for a failure that the network's walls, or an allowed service, are likely to have caused."""

import re

from pytest_isolate._model.levels import Mechanism
from pytest_isolate._model.network import has_loopback

_UNREACHABLE = re.compile(
    "Network is unreachable|Connection refused|Connect call failed|Temporary failure in name resolution"
    "|Name or service not known|Cannot assign requested address"
)
_CUT_OFF = re.compile("(?i)connect|socket|broken pipe|timed out")
_NO_SOCKET = re.compile("No such file or directory|Permission denied|Connection refused")
_SOCKET_PATH = re.compile(r"(?<![\w./-])/[\w./-]{0,200}(?:\.sock|/\.s\.PGSQL\.\d+)(?![\w.])")
_GRANT = "name a service with --isolate-allow=HOST:PORT, or allow everything with --isolate-network=host"


def hint(text: str, network: Mechanism) -> str | None:
    is_forbidden = "Operation not permitted" in text and bool(_CUT_OFF.search(text))
    if not has_loopback(network) and (is_forbidden or _UNREACHABLE.search(text)):
        return (
            "here seccomp refuses all network sockets, even on loopback; "
            "allow the host's network with --isolate-network=host"
        )
    if network.allowed and is_forbidden:
        return "network=False closes the allowed services to a test, and raw sockets are always refused"
    if network.allowed and _CUT_OFF.search(text) and (outages := _outages(network.allowed)):
        return f"{'; '.join(outages)} (isolation is not the cause)"
    if network.name != "none" and _NO_SOCKET.search(text) and (path := _SOCKET_PATH.search(text)):
        return f"the host's Unix sockets are closed; if {path[0]} is one, pass --isolate-allow={path[0]}"
    if network.name != "none" and _UNREACHABLE.search(text):
        return f"tests reach only {', '.join(['their own loopback', *network.allowed])}; {_GRANT}"
    return None


def _outages(allowed: tuple[str, ...]) -> list[str]:
    """Inside the walls, an allowed service refuses connections just when the real one does."""
    from pytest_isolate._model import endpoints
    from pytest_isolate._sandbox.services import Services, describe_outages

    return describe_outages(Services(endpoints.parse(text, "/") for text in allowed))
