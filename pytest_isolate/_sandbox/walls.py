"""The ways of putting a process behind walls, and what each one is seen to achieve."""

import contextlib
import os
import socket
from typing import TYPE_CHECKING

from pytest_isolate._linux import host, libc, namespaces, seccomp, unpatched
from pytest_isolate._linux.cgroups.base import Cgroup
from pytest_isolate._model.errors import Unavailable
from pytest_isolate._model.files import NO_MOVES, NO_NEW_FILES
from pytest_isolate._model.levels import Loss, Mechanism
from pytest_isolate._model.network import NO_LOOPBACK
from pytest_isolate._model.options import Policy
from pytest_isolate._protocol.touch_log import TouchLog
from pytest_isolate._sandbox.files import landlock, mounts
from pytest_isolate._sandbox.files.layout import Access
from pytest_isolate._sandbox.files.outputs import Kind
from pytest_isolate._sandbox.files.preparation import Files

if TYPE_CHECKING:
    from pytest_isolate._sandbox.broker.dispatch import Broker
    from pytest_isolate._sandbox.network.services import Services
    from pytest_isolate._sandbox.watchers.layer_watcher import LayerWatcher
    from pytest_isolate._sandbox.watchers.refusals import Refusals

LISTENERS = "listeners"  # among what `build` returns: the socket that holds the relay's listeners
HELD_BY_WALLS = ("network", "filesystem", "processes")
_HOST_NETWORK = Mechanism("none", "the host's network was asked for", "leave --isolate-network at private")


class Walls:
    """No walls at all, for `reason`. `build` runs in init, and `enter` in the process that it forks."""

    uses_namespaces = False
    broker: "Broker | None" = None
    layer_watcher: "LayerWatcher | None" = None
    unwatched = ""  # why changes and refusals cannot be seen

    def __init__(self, reason: str, remedy: str) -> None:
        self._absent, self.unwatched = Mechanism("none", reason, remedy), reason
        self.variables: dict[str, str] = {}

    def control_folder(self, on_host: str) -> str:
        """Where the folder with the supervisor's socket is, seen from inside."""
        return on_host

    def build(self) -> dict[str, int]:
        if host.is_linux():
            libc.adopt_orphans()
        return {}

    def enter(self) -> dict[str, Mechanism]:
        return dict.fromkeys(HELD_BY_WALLS, self._absent)


class Namespaces(Walls):
    uses_namespaces = True

    def __init__(
        self,
        policy: Policy,
        files: Files,
        log: TouchLog,
        run_cgroup: Cgroup | None,
        control_folder: str | None,
        services: "Services | None" = None,
    ) -> None:
        assert files.layout is not None
        self._files, self._layout, self._control_folder = files, files.layout, control_folder
        self._private_network = policy.network == "private"
        self._unified = run_cgroup.folders.get("core") if run_cgroup else None
        self.variables = _bytecode_variables(policy)
        if self._layout.is_below_repository:
            # git stops looking for its repository at a mount, and the layer is one.
            self.variables["GIT_DISCOVERY_ACROSS_FILESYSTEM"] = "1"
        self._services, self._service_mounts = services, None
        if services:
            from pytest_isolate._sandbox.network.service_mounts import ServiceMounts

            self._service_mounts = ServiceMounts(services, self._layout, files.scratch.path)
        # Only a call that waits can tell apart the workers that share a layer.
        may_share_layer = control_folder is not None and policy.workers != "private"
        self._refusals = self._make_broker(
            log, holds_file_calls=may_share_layer and "files" in policy.fail_on
        )
        self._for_init_only: list[int] = []
        if self._private_network:
            self._layout.hide_host_sockets()
        for mount in host.mounts() if self._unified else ():
            # clone3 can start a process in any v2 cgroup that it can open, even on a read-only mount.
            if mount.kind == "cgroup2":
                self._layout.hide(mount.point)
        if self._unified:
            self._layout.places[self._unified] = Access.READ
        self._view = files.use_mounts()
        self._outside = {kind: namespaces.identity(kind) for kind in ("net", "pid")}
        self._guard_terminal = _can_type_into_terminal()
        if self._guard_terminal:
            with contextlib.suppress(Unavailable):
                seccomp.prepare()

    def _make_broker(self, log: TouchLog, holds_file_calls: bool) -> "Refusals | None":
        """It only watches, unless there are services to close to a test."""
        from pytest_isolate._sandbox.broker.dispatch import Broker
        from pytest_isolate._sandbox.watchers import layer_watcher, refusals, watching

        if obstacle := watching.obstacle():
            self.unwatched = obstacle.reason
            return None
        self.broker, services = Broker(), self._services
        noted = watching.add_to(self.broker, log, self._files, services, holds_file_calls)
        self.layer_watcher = layer_watcher.LayerWatcher(self._files, log, finds_changes=not holds_file_calls)
        self.broker.add(self.layer_watcher)
        if services:
            from pytest_isolate._sandbox.network.service_handlers import ClosedServices

            self.broker.add(ClosedServices(services, noted))
        if self._private_network:
            self.broker.add(refusals.NamespaceRefusals(noted, services.addresses if services else set()))
        return noted

    def control_folder(self, on_host: str) -> str:
        return mounts.CONTROL_FOLDER

    def build(self) -> dict[str, int]:
        if self.broker and self._refusals:
            self.broker.keep_open(*self._refusals.host_sockets.pin())
            self.broker.open()
        namespaces.enter_inner(self._private_network, private_cgroups=self._unified is not None)
        if self.layer_watcher:
            self.layer_watcher.before_mounts()
        kept = self._files.kept
        carried = [one.path for one in kept if one.kind in (Kind.CACHE, Kind.COVERAGE, Kind.STATE)]
        carried += [
            one.path
            for one in kept
            if one.kind is Kind.LOG and os.path.isfile(one.path) and one.path not in self._files.streams
        ]
        folders = [os.path.dirname(one.path) for one in kept]
        if requested := self._files.requested:
            carried += filter(os.path.isfile, requested.reports)
            folders += requested.private_folders(self._layout)
        folders += self._files.reservation.predecessors() if self._files.reservation else []
        with (
            self._service_mounts.building() if self._service_mounts else contextlib.nullcontext() as listeners
        ):
            storages = self._view.build(carried, folders, self._control_folder, self._private_network)
        libc.drop_privileges()
        if self.broker and self.layer_watcher:
            self._for_init_only = self.layer_watcher.after_mounts(storages)
            self.broker.keep_open(*self._for_init_only)
        return storages if listeners is None else storages | {LISTENERS: listeners}

    def enter(self) -> dict[str, Mechanism]:
        for descriptor in self._for_init_only:
            os.close(descriptor)
        if self._guard_terminal:
            with contextlib.suppress(Unavailable):
                rules = seccomp.Filter()
                rules.deny_typing()
                rules.enforce()
        if self._private_network:
            landlock.forbid_outside_sockets(
                [mounts.CONTROL_FOLDER, *_named_sockets(self._files, self._services)]
            )
        if self.broker and self._refusals:
            self._refusals.host_sockets.close()
            closing = seccomp.Filter() if self._services else None
            self.broker.attach(closing)
            if closing:
                closing.enforce()
        apart = {kind for kind, outside in self._outside.items() if namespaces.identity(kind) != outside}
        if "pid" not in apart or not os.statvfs("/").f_flag & os.ST_RDONLY:
            raise Unavailable("the kernel does not show the namespaces that it accepted")
        return {
            "network": Mechanism("namespace", allowed=_names(self._services))
            if "net" in apart
            else _HOST_NETWORK,
            "filesystem": Mechanism("overlay"),
            "processes": Mechanism("namespace"),
        }


class Filters(Walls):
    """Landlock and seccomp, for hosts without user namespaces."""

    def __init__(
        self,
        policy: Policy,
        files: Files,
        log: TouchLog,
        control_folder: str | None,
        why: Unavailable,
        services: "Services | None" = None,
    ) -> None:
        self._services = services
        self._files, self._control_folder, self._why = files, control_folder, why
        self._private_network = policy.network == "private"
        self._missing: dict[str, Unavailable] = {}
        self._abi = 0
        self.variables = _bytecode_variables(policy)
        files.view, files.redirects = None, {}
        try:
            seccomp.prepare()
        except Unavailable as error:
            self._missing["network"] = error
        try:
            self._abi = landlock.abi()
        except Unavailable as error:
            self._missing["filesystem"] = self._missing["processes"] = error
        self._no_broker = self._missing.get("network") or self._make_broker(log)
        self.unwatched = self._no_broker.reason if self._no_broker else ""
        if self._no_broker and files.layout and (losses := self._losses()):
            files.layout.notices.append(f"{self._no_broker.reason}, so {'; '.join(losses)}")
        if not self._abi:
            return
        if self._abi < landlock.ABI_SCOPES and self._no_broker:
            self._missing["processes"] = Unavailable(
                f"Landlock holds signals only from Linux 6.12, and {self._no_broker.reason}",
                self._no_broker.remedy,
            )
        from pytest_isolate._sandbox.landlocked_files import LandlockedFiles

        self._guarded = LandlockedFiles(
            files, control_folder, self._open_sockets(self._services), self._private_network, self.broker, log
        )
        self.variables |= self._guarded.variables

    def _make_broker(self, log: TouchLog) -> Unavailable | None:
        """Returns why there can be none."""
        from pytest_isolate._linux import notifications
        from pytest_isolate._sandbox.broker import dispatch as broker
        from pytest_isolate._sandbox.broker import signal_scope
        from pytest_isolate._sandbox.network import loopback
        from pytest_isolate._sandbox.watchers import watching

        if obstacle := notifications.obstacle():
            return obstacle
        self.broker = broker.Broker()
        refusals = watching.add_to(self.broker, log, self._files, self._services)
        if self._services:
            from pytest_isolate._sandbox.network.service_handlers import ClosedServices, HostsFile

            self.broker.add(ClosedServices(self._services, refusals))
            if self._services.hosts_file:
                self.broker.add(HostsFile(self._services.hosts_file))
        if self._private_network:
            own = [self._files.scratch.folder("shared"), self._files.temp_folder]
            self.broker.add(
                loopback.Loopback(
                    [*own, *map(os.path.realpath, self._open_sockets(None))], refusals, self._services
                )
            )
        if 0 < self._abi < landlock.ABI_SCOPES:
            self.broker.add(signal_scope.SignalScope())
        return None

    def _lost_sockets(self) -> str:
        return NO_LOOPBACK + " or Unix sockets" * (self._abi < landlock.ABI_UNIX_SOCKETS)

    def _losses(self) -> list[str]:
        """What will fail without a broker, for the header."""
        refuses_sockets = self._private_network and "network" not in self._missing
        return [self._lost_sockets()] * refuses_sockets + [NO_NEW_FILES] * bool(self._abi)

    def _open_sockets(self, services: "Services | None") -> list[str]:
        return [*filter(None, [self._control_folder]), *_named_sockets(self._files, services)]

    def build(self) -> dict[str, int]:
        super().build()
        if self.broker:
            # Before the fork, as Landlock lets a process read the memory only of those confined within it.
            libc.drop_privileges(keep_file_override=True)
            if self._abi:
                self._guarded.confine_broker()
            self.broker.open()
        return {}

    def enter(self) -> dict[str, Mechanism]:
        init = os.getppid()
        libc.drop_privileges()
        if self._abi:
            self._guarded.confine_session()
        try:
            self._filter_calls()
        except Unavailable as error:
            self._missing["network"] = error
        if "network" not in self._missing and self._private_network and _can_leave_loopback():
            self._missing["network"] = Unavailable("the seccomp filter has no effect")
        if "processes" not in self._missing and _can_signal(init):
            self._missing["processes"] = Unavailable("signals are not held")
        signals = "landlock" if self._abi >= landlock.ABI_SCOPES else "seccomp"
        held = {
            guarantee: Mechanism(name, self._why.reason, self._why.remedy)
            for guarantee, name in zip(HELD_BY_WALLS, ("seccomp", "landlock", signals), strict=True)
        }
        if self._no_broker:
            reason = f"{self._why.reason}; {self._no_broker.reason}, so {self._lost_sockets()}"
            held["network"] = Mechanism("seccomp", reason, self._no_broker.remedy, losses=("loopback",))
        held["filesystem"] = self._filesystem()
        if self.broker or self._abi >= landlock.ABI_UNIX_SOCKETS:
            allowed = _names(self._services, only_unix=not self.broker)
            held["network"] = held["network"]._replace(allowed=allowed)
        for guarantee, missing in self._missing.items():
            held[guarantee] = Mechanism("none", f"{self._why.reason}; {missing.reason}", missing.remedy)
        return held if self._private_network else held | {"network": _HOST_NETWORK}

    def _filesystem(self) -> Mechanism:
        reasons, remedy = [self._why.reason], self._why.remedy
        losses: list[Loss] = []
        if self._no_broker:
            reasons.append(f"{self._no_broker.reason}, so {NO_NEW_FILES}")
            losses.append("new_files")
            remedy = "; or ".join(filter(None, (self._no_broker.remedy, remedy)))
        if self._abi < landlock.ABI_REFER:
            reasons.append(NO_MOVES)
            losses.append("moves")
        return Mechanism("landlock", "; ".join(reasons), remedy, losses=tuple(losses))

    def _filter_calls(self) -> None:
        if "network" in self._missing:
            return
        rules = seccomp.Filter()
        rules.deny_typing()
        rules.deny_cgroup_escape()
        if 0 < self._abi < landlock.ABI_TRUNCATE and not self.broker:
            rules.deny_truncation_by_name()
        if self.broker:
            self.broker.attach(rules)
        elif self._private_network and self._abi >= landlock.ABI_UNIX_SOCKETS:
            rules.deny_network(unix_types=(socket.SOCK_STREAM, socket.SOCK_DGRAM, socket.SOCK_SEQPACKET))
        elif self._private_network:
            # A process that joins later has to reach the supervisor, whose socket is of this rare type.
            rules.deny_network(unix_types=(socket.SOCK_SEQPACKET,) if self._control_folder else ())
        rules.enforce()


def _bytecode_variables(policy: Policy) -> dict[str, str]:
    """Byte code that reached the host would be run by the next pytest, with or without a sandbox."""
    return {"PYTHONDONTWRITEBYTECODE": "1"} if policy.write else {}


def _named_sockets(files: Files, services: "Services | None") -> list[str]:
    assert files.layout is not None
    named = [path for path in (*files.layout.revealed, *files.layout.write) if not os.path.isdir(path)]
    return named + (services.paths if services else [])


def _names(services: "Services | None", only_unix: bool = False) -> tuple[str, ...]:
    return tuple(str(one) for one in (services.endpoints if services else ()) if one.path or not only_unix)


def _can_type_into_terminal() -> bool:
    """After setsid, only by first claiming a terminal that is nobody's. The filter is slow to load."""
    if host.read_or("/proc/sys/dev/tty/legacy_tiocsti", "1") == "0":
        return False
    return any(os.isatty(descriptor) for descriptor in (0, 1, 2))


def _can_leave_loopback() -> bool:
    try:
        with contextlib.closing(unpatched.socket.socket(socket.AF_INET, socket.SOCK_DGRAM)) as probe:
            return not probe.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16).startswith(b"lo\0")
    except OSError:
        return False


def _can_signal(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except PermissionError:
        return False
    return True
