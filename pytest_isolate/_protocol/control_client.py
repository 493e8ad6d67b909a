"""A pytest's end of its connection to the supervisor."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, TypeVar

from pytest_isolate._linux import host
from pytest_isolate._linux.cgroups import base as cgroups
from pytest_isolate._linux.unpatched import os, socket
from pytest_isolate._model.accepted import Entry
from pytest_isolate._model.errors import Fault
from pytest_isolate._model.results import Limits, Usage
from pytest_isolate._protocol import codec, packets
from pytest_isolate._protocol import control_messages as messages
from pytest_isolate._protocol.activity import MAX_NAME_CHARACTERS, STARTING, Activity, ActivityFile
from pytest_isolate._protocol.control_messages import SandboxFacts as SandboxFacts
from pytest_isolate._protocol.packets import PacketSocket
from pytest_isolate._protocol.touch_log import TouchLog

_GRANT_BYTES = 16384
_ANSWERS: codec.Decoder[messages.Answer] = codec.Decoder(messages.Answer)
_Answer = TypeVar("_Answer")


class Counters(Protocol):
    """All that a process inside the walls can do with a group."""

    def usage(self) -> Usage: ...

    def events(self) -> str:
        """Quicker to read, and changes whenever a limit is hit. It is empty where that cannot be told."""


class _RelayedCounters(NamedTuple):
    ask: Callable[[bytes], bytes]
    request: bytes

    def usage(self) -> Usage:
        return _checked(_ANSWERS.decode_or_none(self.ask(self.request)), messages.Counted).usage

    def events(self) -> str:
        return ""


class ControlClient:
    def __init__(self, connection: PacketSocket, is_worker: bool, report: tuple[str, str] | None) -> None:
        self._connection = connection
        self._finished_tickets: list[int] = []
        self._activity = STARTING
        self.pid = os.getpid()
        welcome, descriptors = self._ask(messages.Hello(self.pid, is_worker, report), messages.Welcome)
        self.sandbox_facts, self.settings = welcome.sandbox_facts, welcome.settings
        self.has_cgroups, self.default_scope = welcome.has_cgroups, welcome.default_scope
        self.takes_report, self.lists_tests = welcome.takes_report, welcome.lists_tests
        self.keeps_report = self.takes_report or self.lists_tests
        has_entries = len(descriptors) > len(messages.SharedFiles._fields) + 1
        self.accepted = _entries_in(descriptors.pop()) if has_entries else ()
        self.touch_log = TouchLog(descriptors.pop())
        files = messages.SharedFiles(*descriptors)
        self.trace, self.journal, self.report, self.coverage = (
            files.trace,
            files.journal,
            files.report,
            files.coverage,
        )
        self._activity_file = ActivityFile(files.activity)

    @classmethod
    def join(cls, path: str, is_worker: bool, report: tuple[str, str] | None) -> ControlClient:
        connection = socket.socket(socket.AF_UNIX, packets.kind())
        try:
            with short_path(path) as address:
                connection.connect(address)
        except OSError as error:
            connection.close()
            raise Fault(f"cannot reach the supervisor at {path}: {error.strerror}") from None
        return cls(PacketSocket(connection, messages.Answer), is_worker, report)

    def _ask(self, request: messages.Request, expected: type[_Answer]) -> tuple[_Answer, list[int]]:
        self._connection.send(request)
        while (packet := self._connection.next()) and isinstance(packet.message, messages.Overdue):
            pass  # for a child that has ended meanwhile
        packet = packet or packets.Packet(None, None, [])
        return _checked(packet.message, expected), packet.descriptors

    def fileno(self) -> int:
        return self._connection.fileno()

    def is_overdue(self) -> bool:
        """Call when `fileno` is readable. Tells whether the child that is at work has passed its deadline."""
        packet = self._connection.next()
        if packet is None:
            raise Fault("the supervisor has gone")
        return packet.message == messages.Overdue(self._activity_file.serial)

    def send(self, request: messages.Request) -> None:
        # A test that runs in the session may have forked, and its copy must stay silent.
        if os.getpid() == self.pid:
            self._connection.send(request)

    def announce(self, activity: Activity) -> None:
        self._activity = activity
        if os.getpid() == self.pid:
            self._activity_file.post(activity)
        if self._finished_tickets:
            self.send(messages.Retire(self._finished_tickets))
            self._finished_tickets.clear()

    def tell_of_starvation(self) -> None:
        self.send(messages.Starved(self._activity.shortened()))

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
        return packets.line_of(messages.Admit(ticket, limits, nodeid[:MAX_NAME_CHARACTERS]))

    def admit(self, request: bytes) -> str:
        """Move the calling process into a new group, and return the answer for `group_granted` to read.

        A child calls this on the link that it inherited, and pays for each page of code that it touches.
        """
        return self._ask_in_private(request).decode("utf-8", "surrogatepass")

    def group_granted(self, answer: str) -> Counters:
        grant = _checked(_ANSWERS.decode_or_none(answer.encode("utf-8", "surrogatepass")), messages.Granted)
        if grant.has_public_counters:
            return cgroups.from_plain(grant.mechanism, grant.folders)
        return _RelayedCounters(self._ask_in_private, packets.line_of(messages.ReadUsage(grant.ticket)))

    def regroup(self, ticket: int, limits: Limits, nodeid: str) -> Counters:
        """Move this whole process, or a child that has been admitted, into a new group."""
        return self.group_granted(self.admit(self.request_admission(ticket, limits, nodeid)))

    def take_over(self) -> None:
        self.pid = os.getpid()
        self.send(messages.TakeOver(self.pid))

    def ask_about_death(
        self, nodeid: str | None, wait_status: int | None, stderr: str = ""
    ) -> messages.DeathFacts | None:
        # In private, as a session that died may have left an answer unread.
        name = nodeid and nodeid[:MAX_NAME_CHARACTERS]
        request = packets.line_of(messages.AskAboutDeath(name, wait_status, stderr))
        return _checked(_ANSWERS.decode_or_none(self._ask_in_private(request)), messages.DeathAnswer).facts

    def is_on_host(self, path: str, variables: tuple[str, ...] = ()) -> bool | None:
        answer = self._ask_in_private(packets.line_of(messages.LookOnHost(path, variables)))
        return _checked(_ANSWERS.decode_or_none(answer), messages.OnHost).exists

    def _ask_in_private(self, request: bytes) -> bytes:
        """The answer comes on a socket of its own, so no other process, and no later request, can get it."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, packets.kind())
        ours.settimeout(None)
        self._connection.socket.sendmsg(
            [request], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, theirs.fileno().to_bytes(4, sys.byteorder))]
        )
        theirs.close()
        answer, extras, _, _ = ours.recvmsg(_GRANT_BYTES, _GRANT_BYTES)
        ours.close()
        for _, _, entrances in extras:
            cgroups.enter(memoryview(entrances).cast("i").tolist())
        return answer

    def dismiss(self, ticket: int, wait: bool) -> None:
        """Have a child's cgroup emptied and removed. Without `wait`, that goes with the next announcement."""
        if wait:
            self._ask(messages.Dismiss(ticket), messages.Dismissed)
        else:
            self._finished_tickets.append(ticket)

    def pass_files(self, writer: int, living: list[int]) -> str:
        return self._ask(messages.PassFiles(writer, living), messages.FilesPassed)[0].failure

    def discarded(self) -> tuple[list[str], int, bool]:
        return self._ask(messages.ListDiscarded(), messages.Discarded)[0]

    def leave_to_session(self) -> None:
        """In a child, give up everything but the file for tracebacks and the touch log."""
        self._connection.close()
        for file in (self.journal, self.report, self.coverage, self._activity_file.descriptor):
            os.close(file)

    def close(self) -> None:
        self.leave_to_session()
        os.close(self.trace)
        os.close(self.touch_log.descriptor)


def _entries_in(descriptor: int) -> tuple[Entry, ...]:
    with open(descriptor, "rb") as file:
        file.seek(0)
        return tuple(map(codec.Decoder[Entry](Entry).decode, file))


def _checked(answer: object, expected: type[_Answer]) -> _Answer:
    if isinstance(answer, messages.Denied):
        raise Fault(f"the supervisor refused a request: {answer.why}")
    if not isinstance(answer, expected):
        raise Fault(f"the supervisor did not answer with {expected.__name__}")
    return answer


@contextlib.contextmanager
def short_path(path: str) -> Iterator[str]:
    """A socket's address holds only about a hundred bytes."""
    if not host.is_linux():
        with contextlib.chdir(os.path.dirname(path)):
            yield os.path.basename(path)
        return
    folder = os.open(os.path.dirname(path), os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)
