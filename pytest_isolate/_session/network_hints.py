"""The line for a failure that the network's walls, or an allowed service, are likely to have caused."""

import re
import shlex
from collections.abc import Sequence

import pytest

from pytest_isolate._compat import pytest_private
from pytest_isolate._model.display import printable
from pytest_isolate._model.levels import Mechanism
from pytest_isolate._model.network import has_loopback
from pytest_isolate._protocol import touch_log
from pytest_isolate._protocol.control_messages import Surroundings
from pytest_isolate._protocol.touch_log import Refused

_UNREACHABLE = (
    "Network is unreachable|Connection refused|Connect call failed|Temporary failure in name resolution"
    "|Name or service not known|Cannot assign requested address"
)
_CUT_OFF = "(?i)connect|socket|broken pipe|timed out"
_FORBIDDEN = "Operation not permitted"
_CLOSED = "network=False closes the allowed services to a test"
_MAX_NAMED = 5


def add(report: pytest.TestReport, refusals: Sequence[Refused], surroundings: Surroundings) -> None:
    network = surroundings.achieved.mechanisms["network"]
    line = for_refusals(refusals)
    if surroundings.unwatched and network.name != "none" and has_loopback(network):
        line = _without_watching(pytest_private.failure_headline(report), network)
    if line:
        pytest_private.append_to_failure(report, line)


def for_refusals(refusals: Sequence[Refused]) -> str | None:
    if not refusals:
        return None
    names = [*dict.fromkeys(map(touch_log.words_for, refusals))]
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    grantable = [one for one in refusals if one.kind in ("service", "lookup")][:_MAX_NAMED]
    flags = (
        f"--isolate-allow={shlex.quote(one.target)}{':PORT' * (one.kind == 'lookup')}" for one in grantable
    )
    kinds = {one.kind for one in refusals}
    cures = [f"to open that, pass {' '.join(flags)}"] * bool(grantable)
    cures += ["only --isolate-network=host opens UDP"] * ("datagram" in kinds)
    cures += [_CLOSED] * ("closed" in kinds)
    return printable(
        f"pytest-isolate: the sandbox refused {', '.join(names[:_MAX_NAMED])}{more}; {'; '.join(cures)}"
    )


def _without_watching(error: str, network: Mechanism) -> str | None:
    """Where nothing sees a refusal, only the error can tell of it."""
    if network.allowed and _FORBIDDEN in error:
        return f"pytest-isolate: {_CLOSED}"
    if not re.search(_UNREACHABLE, error):
        return None
    return printable(
        f"pytest-isolate: tests reach only {', '.join(['their own loopback', *network.allowed])}; "
        "name a service with --isolate-allow=HOST:PORT, or allow everything with --isolate-network=host"
    )


def hint(text: str, network: Mechanism) -> str | None:
    """For the failures that are no refusal of an address."""
    is_forbidden = _FORBIDDEN in text and bool(re.search(_CUT_OFF, text))
    if not has_loopback(network) and (is_forbidden or re.search(_UNREACHABLE, text)):
        return (
            "here seccomp refuses all network sockets, even on loopback; "
            "allow the host's network with --isolate-network=host"
        )
    if network.allowed and re.search(_CUT_OFF, text) and (outages := _outages(network.allowed)):
        return f"{'; '.join(outages)} (isolation is not the cause)"
    return None


def _outages(allowed: tuple[str, ...]) -> list[str]:
    """Inside the walls, an allowed service refuses connections just when the real one does."""
    from pytest_isolate._model import endpoints
    from pytest_isolate._sandbox.services import Services, describe_outages

    return describe_outages(Services(endpoints.parse(text, "/") for text in allowed))
