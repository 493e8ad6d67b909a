"""Typed messages as JSON. A message is a NamedTuple, and is checked against its annotations when decoded.

msgspec does the same, but importing it takes a sixth as long as importing pytest, in each process of a run.
"""

import enum
import functools
import json
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, Literal, TypeVar

_Message = TypeVar("_Message")
_Converter = Callable[[Any], Any]

# Taken now, as a test may patch json. A dataclass crosses as a list, as a NamedTuple does.
_to_json = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, separators=(",", ":"), default=lambda one: [*vars(one).values()]
).encode
_from_json = json.JSONDecoder().decode


class ProtocolError(ValueError):
    """Something arrived from the sandbox that none of our code sends."""


def encode(message: tuple[object, ...]) -> bytes:
    """The result holds no line break."""
    return _to_json([type(message).__name__, *message]).encode("utf-8", "surrogatepass")


class Decoder(Generic[_Message]):
    """`kinds` is a message class, or a union of them."""

    def __init__(self, kinds: Any) -> None:
        self._kinds = {kind.__name__: kind for kind in typing.get_args(kinds) or (kinds,)}

    def decode(self, data: bytes | bytearray) -> _Message:
        try:
            name, *fields = _exactly(list, _from_json(data.decode("utf-8", "surrogatepass")))
            kind = self._kinds[name]
        except (ValueError, TypeError, KeyError, RecursionError):
            raise ProtocolError("it is not a message") from None
        message: _Message = convert(fields, kind)
        return message

    def decode_or_none(self, data: bytes) -> _Message | None:
        """Compare the result with `is`: a message without fields is an empty tuple, and so is false."""
        try:
            return self.decode(data)
        except ProtocolError:
            return None


def convert(plain: object, annotation: Any) -> Any:
    """Make a value of the annotated type from what JSON, or xdist, has made of one."""
    try:
        return _converter(annotation)(plain)
    except (ValueError, TypeError, OverflowError):
        raise ProtocolError("a message has the wrong shape") from None


def prepare(candidates: Iterable[object]) -> None:
    """Build the converters of those that are messages now, so that forks inherit them."""
    for one in candidates:
        if isinstance(one, type) and issubclass(one, tuple):
            _converter(one)


def to_plain(value: object) -> Any:
    """The inverse of `convert`."""
    return _from_json(_to_json(value))


def _exactly(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise TypeError
    return value


def _number(value: Any) -> float:
    number = float(value) if type(value) is int else _exactly(float, value)
    if not -(2.0**63) <= number <= 2.0**63:  # which leaves out NaN too
        raise ValueError
    return number


@functools.cache
def _converter(annotation: Any) -> _Converter:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is Any:
        return lambda value: value
    if annotation is float:
        return _number
    if annotation in (str, int, bool):
        return functools.partial(_exactly, annotation)
    if origin is Literal:
        return lambda value: arguments[arguments.index(value)]
    if origin in (types.UnionType, typing.Union):
        (present,) = (_converter(argument) for argument in arguments if argument is not types.NoneType)
        return lambda value: None if value is None else present(value)
    if origin in (dict, Mapping):
        key_of, entry_of = map(_converter, arguments)
        return lambda value: {key_of(key): entry_of(entry) for key, entry in _exactly(dict, value).items()}
    if origin is list or ... in arguments:
        entry_of = _converter(arguments[0])
        return lambda value: origin(map(entry_of, _exactly(list, value)))
    if origin is tuple:
        return _fixed_tuple(arguments)
    if issubclass(annotation, enum.Enum):
        return annotation  # type: ignore[no-any-return]
    hints = typing.get_type_hints(annotation)  # of a NamedTuple or a dataclass
    converters = {name: _converter(hint) for name, hint in hints.items()}

    def make(value: Any) -> object:
        # Fields with a default may be left out at the end.
        pairs = zip(converters.items(), _exactly(list, value), strict=len(value) > len(converters))
        return annotation(**{name: convert(field) for (name, convert), field in pairs})

    return make


def _fixed_tuple(annotations: tuple[Any, ...]) -> _Converter:
    converters = [_converter(annotation) for annotation in annotations]
    return lambda value: tuple(
        convert(field) for convert, field in zip(converters, _exactly(list, value), strict=True)
    )
