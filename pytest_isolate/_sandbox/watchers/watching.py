"""Adding the watchers to a sandbox's broker."""

from typing import TYPE_CHECKING

from pytest_isolate._linux import notifications, seccomp
from pytest_isolate._model.errors import Unavailable
from pytest_isolate._protocol.touch_log import TouchLog
from pytest_isolate._sandbox.broker.dispatch import Broker
from pytest_isolate._sandbox.broker.recorder import TouchRecorder
from pytest_isolate._sandbox.files.preparation import Files
from pytest_isolate._sandbox.watchers.file_changes import FileChanges
from pytest_isolate._sandbox.watchers.refusals import Refusals

if TYPE_CHECKING:
    from pytest_isolate._sandbox.network.services import Services


def obstacle() -> Unavailable | None:
    try:
        seccomp.prepare()
    except Unavailable as error:
        return error
    return notifications.obstacle()


def add_to(
    broker: Broker, log: TouchLog, files: Files, services: "Services | None", holds_file_calls: bool = True
) -> Refusals:
    """Before any other handler, as the first to answer a call is the last to see it."""
    recorder = TouchRecorder(log)
    broker.keep_open(log.descriptor)
    if holds_file_calls:
        broker.add(FileChanges(files, recorder))
    if services:
        from pytest_isolate._sandbox.watchers.service_calls import ServiceCalls

        broker.add(ServiceCalls(services, recorder))
    return Refusals(broker, recorder, services)
