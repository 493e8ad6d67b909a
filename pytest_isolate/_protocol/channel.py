"""The connection between a session and one child: messages with their length in front."""

import marshal
import struct
import typing
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from pytest_isolate._linux.unpatched import socket
from pytest_isolate._protocol import codec
from pytest_isolate._protocol.child_messages import ChildEvent, Order
from pytest_isolate._protocol.codec import ProtocolError

MAX_MESSAGE_BYTES = 512 * 2**20
MAX_BYTES_PER_TEST = 2 * MAX_MESSAGE_BYTES
_HEADER = struct.Struct("=4sI")
_MAGIC = b"\xf1iso"
_READ_BYTES = 64 * 1024
_EVENTS: codec.Decoder[ChildEvent] = codec.Decoder(ChildEvent)
_ORDER_KINDS = typing.get_args(Order)
_Incoming = TypeVar("_Incoming")


def frame(message: tuple[Any, ...]) -> bytes:
    is_order = type(message) in _ORDER_KINDS
    body = (
        marshal.dumps((_ORDER_KINDS.index(type(message)), (*message,))) if is_order else codec.encode(message)
    )
    return _HEADER.pack(_MAGIC, min(len(body), 2**32 - 1)) + body


def _decode_order(data: bytearray) -> Order:
    """A child trusts its session, and would pay for each page of the codec that it touched."""
    kind, fields = marshal.loads(data)
    return tuple.__new__(_ORDER_KINDS[kind], fields)  # type: ignore[no-any-return]


class FrameReader(Generic[_Incoming]):
    """Turns bytes, however they are cut up, into messages. Raises ProtocolError for anything else."""

    def __init__(self, decode: Callable[[bytearray], _Incoming]) -> None:
        self._decode = decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def has_part(self) -> bool:
        return bool(self._buffer)

    def next(self) -> _Incoming | None:
        buffer = self._buffer
        if not _MAGIC.startswith(buffer[:4]):
            raise ProtocolError("it is not a message")
        if len(buffer) < _HEADER.size:
            return None
        end = _HEADER.size + _HEADER.unpack_from(buffer)[1]
        if end > MAX_MESSAGE_BYTES:
            raise ProtocolError(f"a message is larger than {MAX_MESSAGE_BYTES >> 20} MiB")
        if len(buffer) < end:
            return None
        message = self._decode(buffer[_HEADER.size : end])
        del buffer[:end]
        return message


class Channel(Generic[_Incoming]):
    def __init__(self, connection: socket.socket, decode: Callable[[bytearray], _Incoming]) -> None:
        connection.settimeout(None)
        self.socket = connection
        self.reader = FrameReader(decode)
        self.received_bytes = 0

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: Order | ChildEvent) -> None:
        self.send_frames(frame(message))

    def send_frames(self, frames: bytes) -> None:
        self.socket.sendall(frames, getattr(socket, "MSG_NOSIGNAL", 0))

    def fill(self) -> bool:
        """Read once. Returns False when the other end has gone."""
        try:
            data = self.socket.recv(_READ_BYTES)
        except ConnectionError:
            return False
        self.received_bytes += len(data)
        self.reader.feed(data)
        return bool(data)

    def receive(self) -> _Incoming | None:
        while (message := self.reader.next()) is None:
            if not self.fill():
                return None
        return message

    def close(self) -> None:
        self.socket.close()


def childs_end(descriptor: int) -> Channel[Order]:
    return Channel(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptor), _decode_order)


def pair() -> tuple[Channel[ChildEvent], Channel[Order]]:
    """The session's end, and the child's."""
    first, second = socket.socketpair()
    return Channel(first, _EVENTS.decode), Channel(second, _decode_order)
