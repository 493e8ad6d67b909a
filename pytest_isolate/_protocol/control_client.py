"""A pytest's end of its connection to the supervisor."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from pytest_isolate._linux import host
from pytest_isolate._linux.cgroups import base as cgroups
from pytest_isolate._linux.unpatched import os, socket
from pytest_isolate._model.errors import Fault
from pytest_isolate._model.levels import Achieved
from pytest_isolate._model.options import Setting
from pytest_isolate._model.results import Limits
from pytest_isolate._protocol import packets
from pytest_isolate._protocol.activity import MAX_NAME_CHARACTERS, STARTING, Activity, ActivityFile
from pytest_isolate._protocol.packets import PacketSocket

_GRANT_BYTES = 16384


class Surroundings(NamedTuple):
    """What a process inside the walls may know of them. It holds names and paths, never a hidden value."""

    achieved: Achieved
    ceilings: Limits
    hidden_variables: list[str]
    hidden_paths: list[str]
    protected_paths: list[str]
    homes: list[str]
    redirects: dict[str, str]
    notices: list[str]

    def to_plain(self) -> list[object]:
        return [self.achieved.to_plain(), dataclasses.astuple(self.ceilings), *self[2:]]

    @classmethod
    def from_plain(cls, plain: list[Any]) -> Surroundings:
        return cls(Achieved.from_plain(plain[0]), Limits(*plain[1]), *plain[2:])


class ControlClient:
    def __init__(self, connection: PacketSocket, is_worker: bool, report: tuple[str, str] | None) -> None:
        self._connection = connection
        self._finished_tickets: list[int] = []
        self._activity = STARTING
        self.pid = os.getpid()
        welcome, files = self._ask("hello", pid=self.pid, is_worker=is_worker, report=report)
        self.surroundings = Surroundings.from_plain(welcome["surroundings"])
        self.settings = [Setting(*setting) for setting in welcome["settings"]]
        self.has_cgroups: bool = welcome["has_cgroups"]
        self.keeps_report: bool = welcome["keeps_report"]
        self.trace, self.journal, self.report, self.coverage, activity_file = files
        self._activity_file = ActivityFile(activity_file)

    @classmethod
    def join(cls, path: str, is_worker: bool, report: tuple[str, str] | None) -> ControlClient:
        connection = socket.socket(socket.AF_UNIX, packets.kind())
        try:
            with short_path(path) as address:
                connection.connect(address)
        except OSError as error:
            connection.close()
            raise Fault(f"cannot reach the supervisor at {path}: {error.strerror}") from None
        return cls(PacketSocket(connection), is_worker, report)

    def _ask(self, name: str, **fields: object) -> tuple[dict[str, Any], list[int]]:
        self._connection.send(name, **fields)
        packet = self._connection.next() or packets.Packet(None, None, [])
        return _checked(packet.message, name), packet.descriptors

    def tell(self, name: str, **fields: object) -> None:
        # A test that runs in the session may have forked, and its copy must stay silent.
        if os.getpid() == self.pid:
            self._connection.send(name, **fields)

    def announce(self, activity: Activity) -> None:
        self._activity = activity
        if os.getpid() == self.pid:
            self._activity_file.post(activity)
        if self._finished_tickets:
            self.tell("retire", tickets=self._finished_tickets)
            self._finished_tickets.clear()

    def tell_of_starvation(self) -> None:
        self.tell("starved", activity=self._activity.to_plain())

    @contextlib.contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        before = self._activity
        self.announce(activity)
        try:
            yield
        except SystemExit:
            raise  # the session is ending, and this is what the report should blame
        except BaseException:
            self.announce(before)
            raise
        self.announce(before)

    def suspend_deadline(self) -> None:
        self.announce(self._activity._replace(timeout_seconds=None))

    def request_admission(self, ticket: int, limits: Limits, nodeid: str) -> bytes:
        return packets.encode(
            "admit", ticket=ticket, limits=[*vars(limits).values()], nodeid=nodeid[:MAX_NAME_CHARACTERS]
        )

    def admit(self, request: bytes) -> str:
        """Move the calling process into a new cgroup, and return the answer for `cgroup_granted` to read.

        A child calls this on the link that it inherited, and pays for each page of code that it touches.
        """
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._connection.socket.sendmsg(
            [request], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, theirs.fileno().to_bytes(4, sys.byteorder))]
        )
        theirs.close()
        answer, extras, _, _ = ours.recvmsg(_GRANT_BYTES, _GRANT_BYTES)
        ours.close()
        for _, _, entrances in extras:
            cgroups.enter(memoryview(entrances).cast("i").tolist())
        return answer.decode("ascii")

    def dismiss(self, ticket: int, wait: bool) -> None:
        """Have a child's cgroup emptied and removed. Without `wait`, that goes with the next announcement."""
        if wait:
            self._ask("dismiss", ticket=ticket)
        else:
            self._finished_tickets.append(ticket)

    def discarded(self) -> tuple[list[str], int]:
        answer, _ = self._ask("discarded")
        return answer["paths"], answer["count"]

    def leave_to_session(self) -> None:
        """In a child, give up everything but the file for tracebacks."""
        self._connection.close()
        for file in (self.journal, self.report, self.coverage, self._activity_file.descriptor):
            os.close(file)

    def close(self) -> None:
        self.leave_to_session()
        os.close(self.trace)


def _checked(message: dict[str, Any] | None, question: str) -> dict[str, Any]:
    if message is None:
        raise Fault(f"the supervisor did not answer {question!r}")
    if message["is"] == "refused":
        raise Fault(f"the supervisor refused {question!r}: {message['why']}")
    return message


def cgroup_granted(answer: str) -> cgroups.Cgroup:
    grant = _checked(packets.decode(answer.encode("ascii")), "admit")
    return cgroups.from_plain(grant["mechanism"], grant["folders"])


@contextlib.contextmanager
def short_path(path: str) -> Iterator[str]:
    """A socket's address holds only about a hundred bytes."""
    if not host.is_linux():
        yield path
        return
    folder = os.open(os.path.dirname(path), os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)
