"""The two questions that we put to systemd, over D-Bus."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from pytest_isolate._model.errors import Unavailable
from pytest_isolate._model.results import Limits

_PATIENCE_SECONDS = 10
_SERVICE = "org.freedesktop.systemd1"


def is_running() -> bool:
    return os.path.isdir("/run/systemd/system")


class _Manager:
    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def call(self, path: str, interface: str, method: str, signature: str, *body: object) -> Any:
        import jeepney

        message = jeepney.new_method_call(
            jeepney.DBusAddress(path, _SERVICE, interface), method, signature, body
        )
        reply = self._connection.send_and_get_reply(message, timeout=_PATIENCE_SECONDS)
        if reply.header.message_type is jeepney.MessageType.error:
            raise Unavailable(
                f"systemd refused {method}: {reply.body[0] if reply.body else 'no reason given'}"
            )
        return reply.body[0]

    def ask(self, method: str, signature: str, *body: object) -> Any:
        return self.call("/org/freedesktop/systemd1", f"{_SERVICE}.Manager", method, signature, *body)


@contextlib.contextmanager
def _manager(user: bool) -> Iterator[_Manager]:
    from jeepney.io.blocking import open_dbus_connection

    # Services and cron jobs have no XDG_RUNTIME_DIR, and after su it names another user's.
    default = f"/run/user/{os.geteuid()}"
    runtime = default if os.path.isdir(default) else os.environ.get("XDG_RUNTIME_DIR", default)
    path = f"{runtime}/bus" if user else "/run/dbus/system_bus_socket"
    try:
        with open_dbus_connection(f"unix:path={path}", auth_timeout=_PATIENCE_SECONDS) as connection:
            yield _Manager(connection)
    except (OSError, ValueError) as error:
        raise Unavailable(
            f"systemd does not answer at {path} ({getattr(error, 'strerror', '') or error})"
        ) from None


def is_delegated(unit: str, user: bool) -> bool:
    with _manager(user) as manager:
        interface = f"{_SERVICE}.{unit.rpartition('.')[2].capitalize()}"
        path = manager.ask("GetUnit", "s", unit)
        return bool(
            manager.call(path, "org.freedesktop.DBus.Properties", "Get", "ss", interface, "Delegate")[1]
        )


def start_scope(name: str, user: bool, bound_to: str | None, limits: Limits) -> None:
    """Ask for a delegated scope around this process. The move follows a moment after the reply."""
    properties: list[tuple[str, tuple[str, object]]] = [
        ("Description", ("s", "pytest-isolate")),
        ("PIDs", ("au", [os.getpid()])),
        ("Delegate", ("b", True)),
        ("CollectMode", ("s", "inactive-or-failed")),
    ]
    if bound_to:
        properties += [("BindsTo", ("as", [bound_to])), ("After", ("as", [bound_to]))]
    quota_microseconds = limits.cpu_cores and round(limits.cpu_cores * 1e6)
    for setting, value in (
        ("MemoryMax", limits.memory_bytes),
        ("TasksMax", limits.pids),
        ("CPUQuotaPerSecUSec", quota_microseconds),
    ):
        if value:
            properties.append((setting, ("t", value)))
    with _manager(user) as manager:
        manager.ask("StartTransientUnit", "ssa(sv)a(sa(sv))", name, "fail", properties, [])
