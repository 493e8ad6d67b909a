"""Adding the watchers to a sandbox's broker."""

from pytest_isolate._linux import notifications, seccomp
from pytest_isolate._model.errors import Unavailable
from pytest_isolate._protocol.touch_log import TouchLog
from pytest_isolate._sandbox.broker import Broker
from pytest_isolate._sandbox.files import Files
from pytest_isolate._sandbox.watchers.file_changes import FileChanges
from pytest_isolate._sandbox.watchers.recorder import Recorder
from pytest_isolate._sandbox.watchers.refusals import Refusals


def obstacle() -> Unavailable | None:
    try:
        seccomp.prepare()
    except Unavailable as error:
        return error
    return notifications.obstacle()


def add_to(broker: Broker, log: TouchLog, files: Files, allowed_names: list[str]) -> Refusals:
    """Before any other handler, as the first to answer a call is the last to see it."""
    recorder = Recorder(log)
    broker.keep_open(log.descriptor)
    broker.add(FileChanges(files, recorder))
    return Refusals(broker, recorder, allowed_names)
