"""Logging each existing file that a process was not allowed to change or read, so that a hint can name it."""

from pytest_isolate._linux.notifications import Call
from pytest_isolate._protocol.touch_log import Changing, OpenedMask, RefusedChange, version_of
from pytest_isolate._sandbox.broker.dispatch import Answer, Handler
from pytest_isolate._sandbox.broker.files.operations import Operations
from pytest_isolate._sandbox.broker.recorder import TouchRecorder


class RefusedChanges:
    """A handler that answers as `inner` does."""

    def __init__(self, inner: Handler, operations: Operations, recorder: TouchRecorder) -> None:
        self._inner, self._operations, self._recorder = inner, operations, recorder
        self.watches = inner.watches

    def answer(self, call: Call) -> Answer:
        try:
            return self._inner.answer(call)
        finally:
            while self._operations.refused:
                self._log(call, self._operations.refused.pop())
            while self._operations.appending:
                path = self._operations.appending.pop()
                copy = self._operations.appended_root + path
                if (owner := self._recorder.owner_if_new(call, copy)) is not None:
                    self._recorder.append(Changing(owner, copy, path, version_of(copy)))
            while self._operations.masked:
                path = self._operations.masked.pop()
                if (owner := self._recorder.owner_if_new(call, (OpenedMask, path))) is not None:
                    self._recorder.append(OpenedMask(owner, path))

    def _log(self, call: Call, path: str) -> None:
        # Python goes on without its byte code.
        owner = None if "/__pycache__/" in path else self._recorder.owner_if_new(call, (call.pid, path))
        if owner is not None:
            try:
                process = int(call.status_field("Tgid"))  # the caller may be any thread of it
            except OSError:
                process = call.pid
            self._recorder.append(RefusedChange(owner, path, process))
