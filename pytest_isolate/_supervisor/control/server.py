"""Serving each pytest in the sandbox: the session, its workers, and any that a command starts."""

import contextlib
import os
import re
import signal
import socket
from collections.abc import Callable, Iterator

from pytest_isolate._linux import libc, paths, processes
from pytest_isolate._linux.resource_group import ResourceGroup
from pytest_isolate._model import display
from pytest_isolate._model.accepted import Accepted
from pytest_isolate._model.levels import Achieved
from pytest_isolate._model.options import PER_CHILD, Setting, resolve
from pytest_isolate._model.outputs import Kind
from pytest_isolate._model.results import Usage
from pytest_isolate._protocol import codec, journal, traces
from pytest_isolate._protocol import control_messages as messages
from pytest_isolate._protocol.activity import ActivityFile
from pytest_isolate._protocol.codec import ProtocolError
from pytest_isolate._protocol.control_messages import OWN_TICKET, SandboxFacts, SharedFiles
from pytest_isolate._protocol.packets import Packet, PacketSocket
from pytest_isolate._sandbox.files.layout import Access
from pytest_isolate._supervisor import junit
from pytest_isolate._supervisor.control import in_session_tests
from pytest_isolate._supervisor.control.client import Client
from pytest_isolate._supervisor.outputs import changes
from pytest_isolate._supervisor.sandbox import Sandbox

MAX_CHILDREN_PER_CLIENT = 40
MAX_SOURCES = 50_000
_MAX_DOTENV_CHARACTERS = 2**20
_MAX_NAMES_SHOWN = 200


def sandbox_facts(sandbox: Sandbox, cpu_limited: bool) -> SandboxFacts:
    layout, tree = sandbox.files.layout, sandbox.resources.tree
    return SandboxFacts(
        Achieved(sandbox.mechanisms, cpu_limited),
        sandbox.resources.ceilings,
        [name for name in sandbox.hidden_variables if len(name) < 80][: 4 * _MAX_NAMES_SHOWN],
        layout.hidden[:_MAX_NAMES_SHOWN] if layout else [],
        layout.protected[:_MAX_NAMES_SHOWN] if layout else [],
        layout.homes if layout else [],
        sandbox.files.redirects,
        [*filter(None, [tree.notice if tree else ""]), *sandbox.files.notices()],
        unwatched=sandbox.unwatched,
        requests=sandbox.spec.needs.requests if layout else None,
        copy_root=sandbox.files.copy_root,
        cpu_time=sandbox.spec.policy.cpu_time,
        judges_expected=sandbox.spec.policy.judges_expected,
    )


@contextlib.contextmanager
def _answering(packet: Packet) -> Iterator[PacketSocket]:
    """The socket that came with a request."""
    if len(packet.descriptors) != 1:
        raise ProtocolError
    with socket.socket(fileno=packet.descriptors[0]) as connection:
        packet.descriptors.clear()
        answer = PacketSocket(connection, messages.Request)
        connection.setblocking(False)
        yield answer


def _leave(group: ResourceGroup, occupied: list[ResourceGroup]) -> None:
    """Remove the newest if it is empty, and the oldest in its turn."""
    occupied.append(group)
    for position in (-1, 0):
        if occupied and not (left := occupied.pop(position)).remove_if_empty():
            occupied.append(left)


class ControlServer:
    """Answers clients, and keeps the record of what they were granted.

    With `lists_tests`, each pytest notes which tests it selected and how each one ended.
    """

    def __init__(self, sandbox: Sandbox, lists_tests: bool = False) -> None:
        self._sandbox, policy = sandbox, sandbox.spec.policy
        self.lists_tests = lists_tests or bool(policy.fail_on and sandbox.spec.needs.is_unread)
        self.accepted = Accepted(policy.accept, os.path.realpath(sandbox.spec.needs.project))
        self.cpu_limited = bool(policy.limits.cpu_cores or policy.ceilings.cpu_cores)
        self.clients: list[Client] = []
        self.without_cpu_cgroup: set[tuple[str, str]] = set()
        self.sources: dict[str, bool] = {}
        self.named_as_discarded: set[str] = set()
        self.changed_elsewhere: set[str] = set()  # by private workers that have ended, or undone since
        self.pass_files: Callable[[Client, messages.PassFiles], str] | None = None
        self.a_child_ran_out_of_pids = False
        self.was_refused = self.has_had_clients = self.has_had_standalone = False
        self.not_started: messages.NotStarted | messages.NotLaid | None = None
        self.edits: list[str] = []  # a candidate's, from the top of the project
        self.ignored_edits: list[str] = []
        self._entries_of_forgotten: list[journal.Entry] = []
        self.awaited_reports = {one.path for one in sandbox.files.kept if one.kind is Kind.JUNIT}
        self._lingering: list[ResourceGroup] = []

    @property
    def achieved(self) -> Achieved:
        return Achieved(self._sandbox.mechanisms, self.cpu_limited or bool(self.without_cpu_cgroup))

    def entries(self) -> list[journal.Entry]:
        """What every pytest of the run has noted."""
        return [
            *self._entries_of_forgotten,
            *(entry for client in self.clients for entry in client.entries(self._sandbox.files.copy_root)),
        ]

    def changed_files(self) -> list[str]:
        """A candidate's edits are not the run's, and nor are the folders that they emptied or removed."""
        project = os.path.realpath(self._sandbox.spec.needs.project)
        edited = {f"{project}/{path}" for path in self.edits}
        above = {folder for path in edited for folder in paths.ancestors(path)}
        found = {*changes.changed_files(self._sandbox.files), *self.changed_elsewhere} - above
        return sorted(path for path in found if paths.nearest(path, edited) is None)

    def forget(self, client: Client) -> None:
        self._entries_of_forgotten += client.entries(self._sandbox.files.copy_root)
        self.clients.remove(client)
        client.close()

    def serve(self, client: Client) -> bool:
        """Handle one read. Returns False if there was nothing to read."""
        received = client.connection.receive()
        if received is None:
            self.part(client)
        for packet in received or ():
            try:
                self._handle(client, packet)
            except (ValueError, TypeError, OverflowError):
                self._end_sender(packet.pid)
            except OSError:
                pass  # it did not wait for its answer
            finally:
                for descriptor in packet.descriptors:
                    os.close(descriptor)
        return bool(received)

    def _handle(self, client: Client, packet: Packet) -> None:
        # The command does not inherit this connection, so only our own code can send these.
        if client.is_launched and not client.pid:
            if isinstance(packet.message, messages.NotStarted | messages.NotLaid):
                self.not_started = packet.message
                return
            if isinstance(packet.message, messages.Laid):
                self.edits += packet.message.edited
                self.ignored_edits += packet.message.ignored
                return
        if isinstance(packet.message, messages.Hello) == bool(client.pid):
            raise ProtocolError("Hello comes first, and only once")
        match packet.message:
            case messages.Hello() as hello:
                self._hello(client, hello, packet)
            case messages.Chose() as chose:
                client.policy = resolve(
                    Setting(name, text, name, "/") for name, text in chose._asdict().items()
                )
            case messages.JUnitPrefix(text):
                client.junit_prefix = display.printable(text)
            case messages.Admit() as admit:
                self._admit(client, admit, packet)
            case messages.ReadUsage(ticket):
                self._read_usage(client, ticket, packet)
            case messages.TakeOver(pid) if not self.child_holding(packet.pid):
                client.session_pid = packet.pid or pid
            case messages.AskAboutDeath() as question:
                self._judge_death(client, question, packet)
            case messages.LookOnHost(path, variables):
                with _answering(packet) as answer:
                    answer.send(messages.OnHost(self._is_on_host(path, variables)))
            case messages.Retire(tickets):
                self._retire(client, tickets)
            case messages.Dismiss(ticket):
                self._destroy(client, ticket)
                client.connection.send(messages.Dismissed())
            case messages.PassFiles() as request if self.pass_files and packet.pid == client.session_pid:
                client.connection.send(messages.FilesPassed(self.pass_files(client, request)))
            case messages.ListDiscarded():
                self._list_discarded(client)
            case messages.Sources(sources, rewritten):
                if len(self.sources) < MAX_SOURCES:
                    self.sources |= dict.fromkeys(sources, rewritten)
            case messages.Refusing(cpu_limited):
                self.was_refused = True
                self.cpu_limited |= cpu_limited
            case messages.Starved(activity):
                client.starved_in = activity
            case messages.Finished():
                client.has_finished = True
            case messages.Standalone():
                self._give_terms(client)
            case messages.AskAboutPhase(is_last):
                limits, ceilings = self._sandbox.spec.policy.limits, self._sandbox.resources.ceilings
                client.connection.send(in_session_tests.after_phase(client, is_last, limits, ceilings))
            case _:
                raise ProtocolError

    def _is_on_host(self, path: str, variables: tuple[str, ...]) -> bool | None:
        layout = self._sandbox.files.layout
        if self._sandbox.spec.needs.is_unread:
            return None
        if variables and layout and path in layout.hidden and os.path.isfile(path):
            with contextlib.suppress(OSError), open(path, encoding="utf-8-sig", errors="replace") as file:
                assigned = re.findall(
                    r"(?m)^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=", file.read(_MAX_DOTENV_CHARACTERS)
                )
                return not set(variables).isdisjoint(assigned)
        return not variables and os.path.exists(path) and not self._is_made_by_run(path)

    def _is_made_by_run(self, path: str) -> bool:
        """Without mounts, what tests make is on the host too."""
        files = self._sandbox.files
        with contextlib.suppress(OSError):
            if files.scratch.journal:
                status = libc.file_status(os.path.realpath(path))
                return (status.identity[2] or status.changed_ns) > files.started_ns
        return False

    def child_holding(self, pid: int | None) -> ResourceGroup | None:
        for client in self.clients:
            for ticket, cgroup in client.children.items():
                if ticket != OWN_TICKET and pid in cgroup.pids():
                    return cgroup
        return None

    def _end_sender(self, pid: int | None) -> None:
        """Nonsense from a test costs that test. From anyone else it is ignored."""
        if child := self.child_holding(pid):
            child.kill()

    def _hello(self, client: Client, hello: messages.Hello, packet: Packet) -> None:
        if self.child_holding(packet.pid):
            raise ProtocolError("a test may not ask for cgroups, or it could leave its own")
        client.is_worker = hello.is_worker
        if hello.report and not client.is_worker:
            client.report_path = self._place_for_report(*hello.report)
        self.has_had_clients = True
        client.pid = client.session_pid = packet.pid or hello.pid
        client.files = SharedFiles(*(self._sandbox.scratch.nameless_file() for _ in SharedFiles._fields))
        client.activity_file = ActivityFile(client.files.activity)
        policy = self._sandbox.spec.policy
        # A value given with --isolate-env is in the environment already, and need not fit in a message.
        settings = [
            setting._replace(text="".join(setting.text.partition("=")[:2]))
            if setting.name == "env"
            else setting
            for setting in policy.settings
            if setting.name in (*PER_CHILD, "mode", "require", "network", "allow", "env", "files")
        ]
        welcome = messages.Welcome(
            sandbox_facts(self._sandbox, self.cpu_limited),
            settings,
            has_cgroups=self._sandbox.cgroup is not None,
            takes_report=client.report_path is not None,
            lists_tests=self.lists_tests,
            # A tree gets the verdict that plain pytest gives, in our environment or its own.
            default_scope="session"
            if self._sandbox.spec.needs.is_unread and not policy.fresh_files
            else "auto",
        )
        descriptors = [*client.files, self._sandbox.touch_log.descriptor]
        if entries := policy.accept:
            descriptors.append(self._sandbox.scratch.nameless_file())
            packet.descriptors.append(descriptors[-1])  # to be closed with it
            with open(descriptors[-1], "wb", closefd=False) as file:
                file.write(b"\n".join(map(codec.encode, entries)))
        client.connection.send(welcome, descriptors)

    def _give_terms(self, client: Client) -> None:
        policy, sandbox = self._sandbox.spec.policy, self._sandbox
        self.has_had_standalone = True
        client.policy = policy._replace(scope="session")
        terms = messages.Terms(
            policy.limits,
            self.achieved.level,
            has_cgroups=sandbox.cgroup is not None,
            takes_report=client.report_path is not None,
            fatal_signals=(traces.INTERRUPT_SIGNAL, traces.TRACE_SIGNAL),
            judges_expected=policy.judges_expected,
        )
        client.connection.send(terms)

    def _judge_death(self, client: Client, question: messages.AskAboutDeath, packet: Packet) -> None:
        with _answering(packet) as answer:
            walls = sandbox_facts(self._sandbox, self.cpu_limited)
            facts = in_session_tests.after_death(client, question, self.clients, walls)
            self.a_child_ran_out_of_pids |= bool(facts and facts.usage.refused_forks)
            answer.send(messages.DeathAnswer(facts))

    def _place_for_report(self, path: str, typed: str) -> str | None:
        """Only where the operator named a report, or where the sandbox can write anyway."""
        layout, path = self._sandbox.files.layout, path.removeprefix(self._sandbox.files.copy_root)
        is_sound = (
            "\0" not in path
            and os.path.isabs(path)
            and path == os.path.normpath(path)
            and not os.path.isdir(path)
        )
        is_free = is_sound and not (layout and paths.is_within_any(path, (*layout.protected, *layout.hidden)))
        for one in self._sandbox.files.kept:
            if one.kind is Kind.JUNIT and (path == one.path or typed == one.typed):
                self.awaited_reports.discard(one.path)
                # The command may have changed to a folder of the project before it started pytest.
                has_moved = (
                    is_free
                    and path.endswith(f"/{os.path.normpath(typed)}")
                    and os.path.realpath(path) == path
                )
                return path if has_moved and paths.is_within(path, os.getcwd()) else one.path
        return path if is_free and (layout is None or layout.access(path) is Access.WRITE) else None

    def _admit(self, client: Client, request: messages.Admit, packet: Packet) -> None:
        ticket, limits, nodeid = request
        is_from_session, earlier = packet.pid == client.session_pid, client.children.get(ticket)
        if not packet.pid or (earlier and not is_from_session):
            raise ProtocolError
        pid = client.child_pids.get(ticket, 0) if earlier and ticket != OWN_TICKET else packet.pid
        with _answering(packet) as answer:
            if len(client.children) >= MAX_CHILDREN_PER_CLIENT:
                answer.send(messages.Denied("too many children at once"))
                return
            if earlier and pid != packet.pid and pid not in earlier.pids():
                # It has ended, and its id may be another process's by now.
                answer.send(messages.Granted(earlier.mechanism, earlier.folders, ticket, False))
                return
            try:
                cgroup = self._sandbox.new_group(limits)
                if cgroup is None:
                    raise ProtocolError
                client.children[ticket], client.child_pids[ticket] = cgroup, pid
                if is_from_session:
                    cgroup.admit_running(pid)
                entrances = [] if is_from_session else cgroup.admit(pid)
            except OSError as error:
                answer.send(messages.Denied(f"cannot make its cgroup: {error}"))
                return
            packet.descriptors.extend(entrances)
            if earlier:
                _leave(earlier, client.earlier_groups.setdefault(ticket, []))
            if limits.cpu_cores and "cpu" not in cgroup.folders:
                self.without_cpu_cgroup.add(junit.address(nodeid))
            grant = messages.Granted(cgroup.mechanism, cgroup.folders, ticket, cgroup.has_public_counters())
            answer.send(grant, entrances)

    def _read_usage(self, client: Client, ticket: int, packet: Packet) -> None:
        with _answering(packet) as answer:
            cgroup = client.children.get(ticket)
            answer.send(messages.Counted(cgroup.usage() if cgroup else Usage()))

    def _retire(self, client: Client, tickets: list[int]) -> None:
        # These had a whole test's time to exit, so most go at the first attempt.
        self._lingering = [cgroup for cgroup in self._lingering if not cgroup.remove_if_empty()]
        while len(self._lingering) > MAX_CHILDREN_PER_CLIENT:
            self._lingering.pop(0).destroy()
        for ticket in tickets:
            cgroup = client.children.pop(ticket, None)
            client.child_pids.pop(ticket, None)
            if cgroup and not cgroup.remove_if_empty():
                for pid in cgroup.pids():
                    processes.send(pid, signal.SIGKILL)
                self._lingering.append(cgroup)

    def _destroy(self, client: Client, ticket: int) -> None:
        if child := client.children.pop(ticket, None):
            self.a_child_ran_out_of_pids |= bool(child.usage().refused_forks)
            child.destroy()
        client.child_pids.pop(ticket, None)
        for group in client.earlier_groups.pop(ticket, ()):
            group.destroy()

    def _list_discarded(self, client: Client) -> None:
        found = self.accepted.unaccepted_changes(self.changed_files())
        self.named_as_discarded.update(found)
        are_saved = changes.are_any_saved(self._sandbox.files, found)
        client.connection.send(
            messages.Discarded([path[-200:] for path in found[:50]], len(found), are_saved)
        )

    def close(self) -> None:
        for client in self.clients:
            client.close()

    def part(self, client: Client) -> None:
        client.read_activity()
        client.is_connected = False
        for ticket in client.children.keys() - {OWN_TICKET}:
            with contextlib.suppress(OSError):
                client.children.pop(ticket).destroy()
