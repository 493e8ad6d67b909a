"""Logging every connection of a process tree, so that C libraries and other programs count."""

import contextlib
import os
import select
import socket
import subprocess

import psutil

from pytest_isolate._linux import addresses, host, libc, notifications, seccomp
from pytest_isolate._model.errors import Unavailable
from pytest_isolate._protocol import packets, survey_log

_POLL_MILLISECONDS = 50


class Watcher(contextlib.ExitStack):
    """`attach` runs in the new process, and `serve` in ours until that has ended."""

    def __init__(self, log_path: str) -> None:
        super().__init__()
        self._log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
        self.callback(os.close, self._log)
        self._ours, self._theirs = map(self.enter_context, socket.socketpair())
        self.obstacle = _obstacle()

    def attach(self) -> None:
        if not self.obstacle:
            libc.forbid_new_privileges()
            socket.send_fds(self._theirs, [b"."], [seccomp.listen((seccomp.WatchedCall("connect"),))])

    def serve(self, process: "subprocess.Popen[bytes]") -> None:
        poller = select.poll()
        if not self.obstacle:
            (listener,) = socket.recv_fds(self._ours, 1, 1)[1]
            self.callback(os.close, listener)
            poller.register(listener, select.POLLIN)
        while process.poll() is None:
            for source, events in poller.poll(_POLL_MILLISECONDS):
                if not events & select.POLLIN:
                    poller.unregister(source)
                elif call := notifications.receive(source):
                    try:
                        with contextlib.suppress(OSError, psutil.Error):
                            self._note(call)
                    finally:
                        call.proceed()

    def _note(self, call: notifications.Call) -> None:
        if call.name != "connect":
            return
        # Resolvers connect UDP sockets, and no option opens UDP.
        protocol = os.getxattr(f"/proc/{call.pid}/fd/{call.integer(0)}", "system.sockprotoname")
        for address in addresses.destinations(call) if protocol.startswith((b"TCP", b"UNIX")) else ():
            caller = psutil.Process(int(call.status_field("Tgid")))
            pids = [one.pid for one in (caller, *caller.parents())]
            if isinstance(address, addresses.Internet):
                entry = survey_log.Connected(pids, address.as_destination().host, address.port)
            elif isinstance(address, addresses.SocketFile):
                entry = survey_log.Connected(pids, os.path.join(caller.cwd(), address.path), 0)
            else:
                continue
            os.write(self._log, packets.line_of(entry))


def _obstacle() -> str:
    if not host.is_linux():
        return "this is not Linux"
    try:
        seccomp.prepare()
    except Unavailable as error:
        return error.reason
    found = notifications.obstacle()
    return found.reason if found else ""
