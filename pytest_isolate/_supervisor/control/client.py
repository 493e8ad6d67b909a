"""The supervisor's record of one connected pytest."""

import os

from pytest_isolate._linux.resource_group import ResourceGroup
from pytest_isolate._model.options import Policy
from pytest_isolate._model.results import Usage, Verdict
from pytest_isolate._protocol import journal
from pytest_isolate._protocol.activity import STARTING, Activity, ActivityFile
from pytest_isolate._protocol.control_messages import OWN_TICKET, SharedFiles
from pytest_isolate._protocol.packets import PacketSocket


class Client:
    """Its pid is 0 until it has said hello. `session_pid` differs if that process is the restarter."""

    def __init__(self, connection: PacketSocket) -> None:
        self.connection = connection
        self.pid = self.session_pid = 0
        self.is_worker = False
        self.is_launched = False  # whether it is the connection that the sandbox was started with
        self.is_connected = True
        self.has_finished = False
        self.is_being_stopped = False  # with the whole run, so its death is no test's fault
        self.report_path: str | None = None
        self.junit_prefix = ""
        self.starved_in: Activity | None = None
        self.policy: Policy | None = None
        self.activity = STARTING
        self.busy_since: float | None = None  # until the deadlines are next checked
        self.cpu_seconds_before: float | None = None
        self.out_of_cpu_time: tuple[float, Verdict] | None = None  # since when
        self.interruptions = 0  # of the test that it is running itself
        self.counted = Usage()  # in its own group, when it last asked about a finished test
        self.files: SharedFiles | None = None
        self.activity_file: ActivityFile | None = None
        self.children: dict[int, ResourceGroup] = {}
        self.child_pids: dict[int, int] = {}
        self.earlier_groups: dict[int, list[ResourceGroup]] = {}  # that a ticket's holder has moved out of

    def read_activity(self) -> None:
        news = self.activity_file.news() if self.activity_file else None
        if news:
            self.activity, self.interruptions, self.busy_since = news, 0, None
            self.cpu_seconds_before = self.out_of_cpu_time = None

    def own_usage(self) -> Usage:
        own = self.children.get(OWN_TICKET)
        return own.usage() if own else Usage()

    def entries(self, copy_root: str = "") -> list[journal.Entry]:
        return list(journal.read(self.files.journal, copy_root)) if self.files else []

    def close(self) -> None:
        self.connection.close()
        for descriptor in self.files or ():
            os.close(descriptor)
        self.files = None
