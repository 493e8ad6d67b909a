"""The line for a failure that the network's walls, or an allowed service, are likely to have caused."""

import re
import shlex
from collections.abc import Collection, Sequence

import pytest

from pytest_isolate._model.display import printable
from pytest_isolate._model.levels import Mechanism
from pytest_isolate._model.network import has_loopback
from pytest_isolate._protocol import touch_log
from pytest_isolate._protocol.control_messages import SandboxFacts
from pytest_isolate._protocol.touch_log import Refused
from pytest_isolate._pytest_api import pytest_private

# In the words of glibc and of musl.
_UNRESOLVED = "Temporary failure in name resolution|Name or service not known|Name does not resolve"
_UNREACHABLE = (
    "Network (is )?unreachable|Connection refused|Connect call failed"
    f"|Cannot assign requested address|Address not available|{_UNRESOLVED}"
)
_CUT_OFF = "(?i)connection (reset|aborted|closed|lost|timed out)|closed the connection|broken pipe"
_FORBIDDEN = "Operation not permitted"
_CLOSED = "network=False closes the allowed services to a test"
_NO_SOCKETS = (
    "here seccomp refuses all network sockets, even on loopback; "
    "allow the host's network with --isolate-network=host"
)
_MAX_NAMED = 5
_SEARCHED_CHARACTERS = 20_000


def add(
    report: pytest.TestReport,
    refusals: Sequence[Refused],
    dialled: Collection[str],
    sandbox_facts: SandboxFacts,
) -> None:
    """`dialled` are the allowed services that the test was seen to need."""
    network = sandbox_facts.achieved.mechanisms["network"]
    refusal = for_refusals(refusals)
    if sandbox_facts.unwatched and network.name != "none" and has_loopback(network):
        refusal = _without_watching(pytest_private.failure_headline(report), network)
    cause = None
    if not has_loopback(network) and _was_denied_a_socket(report):
        cause = _NO_SOCKETS
    elif outages := _outages(_suspects(report, dialled, network.allowed, bool(sandbox_facts.unwatched))):
        cause = "; ".join(outages) + " (isolation is not the cause)" * (not refusals)
    for line in filter(None, (cause and printable(f"pytest-isolate: {cause}"), refusal)):
        pytest_private.append_to_failure(report, line)


def is_cut_off(report: pytest.TestReport) -> bool:
    """Whether the exception tells of a connection that broke."""
    return bool(re.search(_CUT_OFF, _messages(report)))


def _messages(report: pytest.TestReport) -> str:
    """Of the exceptions alone, as the source in a traceback may hold any word."""
    return "\n".join(message[:_SEARCHED_CHARACTERS] for _, message in pytest_private.failure_causes(report))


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


def _was_denied_a_socket(report: pytest.TestReport) -> bool:
    return bool(re.search(_UNREACHABLE, _messages(report))) or any(
        _FORBIDDEN in message and re.search("(?i)connect|socket", f"{file.rpartition('/')[2]} {message}")
        for file, message in pytest_private.failure_causes(report)
    )


def _suspects(
    report: pytest.TestReport, dialled: Collection[str], allowed: Sequence[str], is_unwatched: bool
) -> Sequence[str]:
    """The allowed services whose outage would explain the failure."""
    error = _messages(report)
    if is_unwatched:
        is_missing = "No such file" in error and any(one in error for one in allowed)
        return allowed if is_missing or re.search(_UNREACHABLE, error) or is_cut_off(report) else []
    # We do not see a C library look up an allowed name, but its error gives that name.
    names = re.findall(r"[\w.-]+", error) if re.search(_UNRESOLVED, error) else []
    return [one for one in allowed if one in dialled or one.rpartition(":")[0] in names]


def _outages(services: Sequence[str]) -> list[str]:
    """Inside the walls, an allowed service refuses connections just when the real one does."""
    if not services:
        return []
    from pytest_isolate._model import endpoints
    from pytest_isolate._sandbox.network.services import Services, describe_outages

    return describe_outages(Services(endpoints.parse(text, "/") for text in services))
