"""Old files that a test could not change for want of a layer. Its result may rest on what they still hold."""

import shlex

import pytest

from pytest_isolate._explain import touches
from pytest_isolate._model import accepted, display
from pytest_isolate._protocol.touch_log import RefusedChange


def behind(item: pytest.Item, seen: touches.Touches, own: touches.Findings) -> list[RefusedChange]:
    """Those of the hooks, imports and wide fixtures that prepared for the test, and then its own."""
    log = seen.log

    def is_needed(one: RefusedChange) -> bool:
        places = [item.nodeid, *([log.names[one.owner].nodeid] if one.owner in log.names else [])]
        return one.is_needed and not seen.accepted.covers(accepted.FILE, one.path, *places)

    has_others = not all(map(log.is_test, log.refused_changes))
    owners = (*touches.preparers_of(item), *touches.wide_fixtures_of(item)) if has_others else ()
    earlier = (one for owner in owners for one in log.refused_changes.get(owner, ()))
    return [
        *filter(is_needed, earlier),
        *(one._replace(is_needed=is_needed(one)) for one in own.refused_changes),
    ]


def not_their_own(refused: RefusedChange) -> str:
    cure = f"run on a throwaway copy with {refused.copy_flags} or " if refused.copy_flags else ""
    return (
        f"without namespaces, tests cannot change {refused.path}, as they did not make it; "
        f"{cure}allow that for good with --isolate-write={shlex.quote(refused.path)}"
    )


def objection(refused: list[RefusedChange], seen: touches.Touches) -> str:
    """Why the test must not pass. Empty if it may."""
    if (one := next((one for one in refused if one.is_needed), None)) is None:
        return ""
    named = seen.log.names.get(one.owner)
    who = "it" if seen.log.is_test(one.owner) else named.name if named else "a hook or a plugin"
    flag = accepted.flag_for(accepted.FILE, seen.shortened(one.path))
    lines = (
        f"cannot count as passed, as {who} went on after a change was refused.",
        not_their_own(one),
        f"If the result does not depend on it, pass {flag}",
    )
    return "\n".join(map(display.printable, lines))
