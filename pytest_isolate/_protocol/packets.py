"""Messages between the supervisor and the processes that it starts: one to a line, with descriptors."""

from __future__ import annotations

import array
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from pytest_isolate._linux import host
from pytest_isolate._linux.unpatched import os, socket
from pytest_isolate._protocol import codec

MAX_MESSAGE_BYTES = 128 * 1024
_MAX_DESCRIPTORS = 8
_CREDENTIALS = struct.Struct("3i")


class Packet(NamedTuple):
    """`message` is None for garbage. `pid` is the kernel's word for who sent it, where it gives one."""

    message: object
    pid: int | None
    descriptors: list[int]


def kind() -> int:
    return socket.SOCK_SEQPACKET if host.is_linux() else socket.SOCK_STREAM


def line_of(message: tuple[object, ...]) -> bytes:
    return codec.encode(message) + b"\n"


class PacketSocket:
    """`kinds` is the union of the message classes that this end accepts."""

    def __init__(self, connection: socket.socket, kinds: Any) -> None:
        self.socket = connection
        self._decoder: codec.Decoder[object] = codec.Decoder(kinds)
        self._packets = connection.type == socket.SOCK_SEQPACKET
        self._partial = b""
        self._waiting: list[Packet] = []
        connection.settimeout(None)

    @classmethod
    def pair(cls, to_first: Any, to_second: Any) -> tuple[PacketSocket, PacketSocket]:
        """The first end learns who sends each message."""
        outer, inner = socket.socketpair(socket.AF_UNIX, kind())
        ask_for_credentials(outer)
        return cls(outer, to_first), cls(inner, to_second)

    def fileno(self) -> int:
        return self.socket.fileno()

    def close(self) -> None:
        self.socket.close()

    def send(self, message: tuple[object, ...], descriptors: Sequence[int] = ()) -> None:
        rights = (
            [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))] if descriptors else []
        )
        self.socket.sendmsg([line_of(message)], rights)

    def receive(self) -> list[Packet] | None:
        """What one read brings, or None once the other end has gone."""
        space = socket.CMSG_SPACE(4 * _MAX_DESCRIPTORS) + socket.CMSG_SPACE(_CREDENTIALS.size)
        try:
            data, extras, _, _ = self.socket.recvmsg(MAX_MESSAGE_BYTES, space)
        except BlockingIOError:
            return []
        except OSError:
            return None
        pid = None
        descriptors: list[int] = []
        for _, extra_kind, extra in extras:
            if extra_kind == socket.SCM_RIGHTS:
                descriptors += array.array("i", extra[: len(extra) // 4 * 4])
            elif len(extra) == _CREDENTIALS.size:
                pid = _CREDENTIALS.unpack(extra)[0]
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        # An empty packet reads like the end of the file, but it comes with a sender.
        if not data and not pid:
            return None
        lines = [data]
        if not self._packets:
            *lines, self._partial = (self._partial + data).split(b"\n")
            if len(self._partial) > MAX_MESSAGE_BYTES:
                lines, self._partial = [*lines, b""], b""
        received = [Packet(self._decoder.decode_or_none(line), pid, []) for line in lines]
        if received:
            received[-1].descriptors.extend(descriptors)
        else:
            for descriptor in descriptors:
                os.close(descriptor)
        return received

    def has_more(self) -> bool:
        return bool(self._waiting)

    def next(self) -> Packet | None:
        """Wait for one message."""
        while not self._waiting:
            packets = self.receive()
            if packets is None:
                return None
            self._waiting = packets
        return self._waiting.pop(0)


def ask_for_credentials(connection: socket.socket) -> None:
    if host.is_linux():
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
