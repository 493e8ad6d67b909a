"""Accepting each pytest's connection, and passing what arrives on it to the control server."""

import contextlib
import socket
from collections.abc import Iterator

from pytest_isolate._protocol import control_client, packets
from pytest_isolate._protocol.control_messages import Request
from pytest_isolate._protocol.packets import PacketSocket
from pytest_isolate._supervisor.control.client import Client
from pytest_isolate._supervisor.run import Run

MAX_CONNECTIONS = 512
_LAST_READS = 10_000


@contextlib.contextmanager
def listening(path: str) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX, packets.kind()) as listener:
        packets.ask_for_credentials(listener)
        with control_client.short_path(path) as address:
            listener.bind(address)
        listener.listen(128)
        listener.setblocking(False)
        yield listener


class Connections:
    def __init__(self, run: Run) -> None:
        self._loop, self._server, self._sandbox = run.loop, run.server, run.sandbox

    def add(self, connection: PacketSocket) -> Client:
        connection.socket.setblocking(False)
        client = Client(connection)
        self._server.clients.append(client)
        self._loop.watch(connection, lambda: self._serve(client))
        return client

    def accept_from(self, listener: socket.socket) -> None:
        self._loop.watch(listener, lambda: self._accept(listener))

    def drain(self) -> None:
        """Read what clients said just before they ended."""
        for client in self._connected():
            for _ in range(_LAST_READS):
                if not self._server.serve(client):
                    break
            client.read_activity()

    def _connected(self) -> list[Client]:
        return [client for client in self._server.clients if client.is_connected]

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            connection, _ = listener.accept()
            if len(self._connected()) < MAX_CONNECTIONS:
                self.add(PacketSocket(connection, Request))
            else:
                connection.close()

    def _serve(self, client: Client) -> None:
        self._server.serve(client)
        if client.is_connected:
            return
        self._loop.unwatch(client.connection)
        client.connection.close()
        has_more_to_give = not client.has_finished or client.report_path or client.pid == self._sandbox.pid
        if not (client.pid and has_more_to_give):
            self._server.forget(client)
