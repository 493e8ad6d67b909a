"""The arguments of `@pytest.mark.isolated`."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from pytest_isolate._model import parsing
from pytest_isolate._model.errors import BadValue
from pytest_isolate._model.results import Limits

if TYPE_CHECKING:
    from pytest_isolate._model.endpoints import Endpoint

_LIMIT_FIELDS = {"mem": "memory_bytes", "pids": "pids", "cpu": "cpu_cores", "timeout": "timeout_seconds"}
# Names from other plugins and from our own results, too far from ours to be guessed by spelling.
_ALIASES = {"memory": "mem", "memory_bytes": "mem", "mem_limit": "mem", "ram": "mem", "cpu_limit": "cpu"}


class MarkerRequest(NamedTuple):
    """What a test's markers ask for. None leaves the run's setting alone."""

    limits: Limits
    env: tuple[str, ...] = ()
    network: bool | None = None
    scope: str | None = None
    services: tuple["Endpoint", ...] = ()


def _environment(value: object) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        value = [f"{name}={content}" for name, content in value.items()]
    entries = [value] if isinstance(value, str) else value
    if not isinstance(entries, list | tuple | set | frozenset):
        raise BadValue('expected a list such as ["NAME", "AWS_*", "MODE=test"]')
    if not all(isinstance(entry, str) for entry in entries):
        raise BadValue("expected each entry to be text")
    return tuple(map(parsing.environment_entry, entries))


def _network(value: object) -> bool | tuple[str, ...]:
    if isinstance(value, bool):
        return value
    # A bare word such as "no" cannot be a service.
    entries = [value] if isinstance(value, str) and not value.isalpha() else value
    if not isinstance(entries, list | tuple | set | frozenset):
        raise BadValue('expected True or False, or a list of services such as ["db:5432"]')
    return tuple(map(str, entries)) or False


def _services(entries: tuple[str, ...], base: str) -> tuple["Endpoint", ...]:
    from pytest_isolate._model import endpoints

    return endpoints.parse_all(entries, "@pytest.mark.isolated(network=)", base)


_PARSERS: dict[str, Callable[[object], object]] = {
    "mem": lambda value: parsing.size(str(value)),
    "timeout": lambda value: parsing.duration(str(value)) or None,
    "cpu": lambda value: parsing.cores(str(value)),
    "pids": lambda value: parsing.count(str(value)),
    "env": _environment,
    "network": _network,
    "scope": lambda value: parsing.word(str(value), parsing.SCOPES),
}


def read(
    markers: Iterable[tuple[tuple[object, ...], Mapping[str, object]]], defaults: Limits, base: str = "/"
) -> MarkerRequest:
    """`markers` holds each marker's positional and keyword arguments, nearest first.

    Relative paths start from `base`.
    """
    values: dict[str, Any] = {}
    for positional, keywords in markers:
        if positional:
            raise BadValue(
                f"@pytest.mark.isolated takes keyword arguments only, not {positional[0]!r}; "
                f"they are {', '.join(_PARSERS)}"
            )
        for name, value in keywords.items():
            if name not in _PARSERS:
                hint = parsing.suggestion(_ALIASES.get(name, name.lower()), _PARSERS)
                raise BadValue(
                    f"@pytest.mark.isolated has no argument {name!r}{hint}; it takes {', '.join(_PARSERS)}"
                )
            if value is None:
                continue
            try:
                values.setdefault(name, _PARSERS[name](value))
            except BadValue as error:
                raise BadValue(
                    f"invalid value {value!r} for @pytest.mark.isolated({name}=): {error}"
                ) from None
    if isinstance(values.get("network"), tuple):
        values["services"] = _services(values.pop("network"), base)
    overrides = {field: values.pop(name) for name, field in _LIMIT_FIELDS.items() if name in values}
    return MarkerRequest(dataclasses.replace(defaults, **overrides), **values)
