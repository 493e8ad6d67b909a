"""The connection between a session and one child: length-prefixed JSON."""

import json
import struct
from typing import Any

from pytest_isolate._linux.unpatched import socket
from pytest_isolate._protocol.codec import ProtocolError

MAX_MESSAGE_BYTES = 512 * 2**20
MAX_BYTES_PER_TEST = 2 * MAX_MESSAGE_BYTES
_HEADER = struct.Struct("=4sI")
_MAGIC = b"\xf1iso"
_READ_BYTES = 64 * 1024

# Taken now, as a test may patch json.
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode
_decode = json.JSONDecoder().decode

Message = list[Any]


def frame(message: Message) -> bytes:
    body = _encode(message).encode("utf-8", "surrogatepass")
    return _HEADER.pack(_MAGIC, min(len(body), 2**32 - 1)) + body


class Decoder:
    """Turns bytes, however they are cut up, into messages. Raises ProtocolError for anything else."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next(self) -> Message | None:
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
        try:
            message = _decode(buffer[_HEADER.size : end].decode("utf-8", "surrogatepass"))
        except (ValueError, RecursionError):
            raise ProtocolError("a message is not JSON") from None
        del buffer[:end]
        if not (isinstance(message, list) and message and isinstance(message[0], str)):
            raise ProtocolError("a message has no name")
        return message


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        self.socket = connection
        self.decoder = Decoder()
        self.received_bytes = 0

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        first, second = socket.socketpair()
        return cls(first), cls(second)

    def send(self, *message: Any) -> None:
        self.send_frames(frame(list(message)))

    def send_frames(self, frames: bytes) -> None:
        self.socket.sendall(frames, getattr(socket, "MSG_NOSIGNAL", 0))

    def fill(self) -> bool:
        """Read once. Returns False when the other end has gone."""
        try:
            data = self.socket.recv(_READ_BYTES)
        except ConnectionError:
            return False
        self.received_bytes += len(data)
        self.decoder.feed(data)
        return bool(data)

    def receive(self) -> Message | None:
        while (message := self.decoder.next()) is None:
            if not self.fill():
                return None
        return message

    def close(self) -> None:
        self.socket.close()
