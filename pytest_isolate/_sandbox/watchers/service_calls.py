"""Logging which allowed services are dialled, so that an outage is named only to those who met it."""

import contextlib

from pytest_isolate._linux import addresses
from pytest_isolate._linux.addresses import Address, Internet, SocketFile
from pytest_isolate._linux.notifications import Call
from pytest_isolate._linux.seccomp import WatchedCall
from pytest_isolate._linux.unpatched import os, socket
from pytest_isolate._model.endpoints import Endpoint
from pytest_isolate._protocol.touch_log import Dialled
from pytest_isolate._sandbox.broker.recorder import TouchRecorder
from pytest_isolate._sandbox.network.services import Services


class ServiceCalls:
    """A handler that passes every call on."""

    watches = (WatchedCall("connect"),)

    def __init__(self, services: Services, recorder: TouchRecorder) -> None:
        self._services, self._recorder = services, recorder

    def answer(self, call: Call) -> None:
        with contextlib.suppress(OSError):
            for destination in addresses.destinations(call):
                for service in self._services_at(call, destination):
                    if (owner := self._recorder.owner_if_new(call, service)) is not None:
                        self._recorder.append(Dialled(owner, str(service)))

    def _services_at(self, call: Call, destination: Address) -> list[Endpoint]:
        if isinstance(destination, Internet) and addresses.protocol_of(call) == socket.IPPROTO_TCP:
            return self._services.at_address(destination.as_destination())
        if isinstance(destination, SocketFile) and self._services.paths:
            # By name, as the socket of a service that is down may be missing.
            path = os.path.join(os.readlink(f"/proc/{call.pid}/cwd"), destination.path)
            return self._services.at_path(os.path.realpath(path))
        return []
