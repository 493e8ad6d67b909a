"""The pool's handle on its warm process."""

import contextlib
import importlib.util
import os
import re
import selectors
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence

from pytest_isolate._linux import paths
from pytest_isolate._model import commands
from pytest_isolate._protocol import codec
from pytest_isolate._protocol.pool_messages import BadPreload, Ready, WarmUp

_BOOT = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "_warm", "boot.py")
_DEPENDENCIES = ("psutil", "pyseccomp", "jeepney")
# The second form is what pip and uv write where the interpreter's path is long or holds a space.
_SHEBANG = rb"#!(?:/bin/sh\n'''exec' ([\"']?)(?P<quoted>/.+?)\1 \"\$0\"|(?P<plain>/\S+)\n)"
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class CannotWarmUp(Exception):
    """The message is the reason."""


class CannotPreload(CannotWarmUp, ValueError):
    pass


def interpreter_of(program: Sequence[str], tree: str, path: str | None) -> tuple[str, str | None]:
    """The Python that the command would start, and its script, which `python -m pytest` has not."""
    if not commands.is_pytest(program):
        raise CannotWarmUp("the command is neither `pytest` nor `python -m pytest`")
    folders = [os.path.join(tree, one) for one in (path or os.defpath).split(os.pathsep)]
    given = os.path.join(tree, program[0]) if "/" in program[0] else program[0]
    if not (found := shutil.which(given, path=os.pathsep.join(folders))):
        raise CannotWarmUp(f"there is no program {program[0]}")
    python, script = found, None
    if not os.path.basename(found).startswith("python") and (line := re.match(_SHEBANG, _head(found))):
        python, script = os.fsdecode(line["quoted"] or line["plain"]), found
    # Such as a shim of pyenv's, whose choice depends on the folder.
    if not os.path.basename(python).startswith("python") or _head(python).startswith(b"#!"):
        raise CannotWarmUp(f"{found} is a wrapper, which may start any interpreter")
    return python, script


def _head(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(4096)
    return b""


class WarmProcess:
    """Without the command's `python`, it is the caller's own interpreter and holds only the supervisor."""

    def __init__(
        self,
        tree: str,
        variables: Mapping[str, str],
        python: str | None = None,
        script: str | None = None,
        preload: Sequence[str] = (),
    ) -> None:
        self.variables, self.holds_pytest = variables, python is not None
        specs = filter(None, map(importlib.util.find_spec, _DEPENDENCIES))
        homes = [next(iter(spec.submodule_search_locations or ()), spec.origin) for spec in specs]
        python_path = variables.get("PYTHONPATH", "").split(os.pathsep)
        lent = [os.path.dirname(home) for home in homes if home]
        order = WarmUp(os.getpid(), tree, self.holds_pytest, script, [*preload], python_path, lent)
        python = python or sys.executable
        # An environment in the tree is part of the base, which gains no byte code.
        flags = ["-B"] * paths.is_within(os.path.realpath(os.path.dirname(python)), os.path.realpath(tree))
        self._socket, theirs = socket.socketpair()
        self._closing = threading.Lock()  # one job's thread may close the socket as another's sends
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(self._socket).settimeout(None)
            with theirs:
                # Far from the tree and without PYTHONPATH, it imports none of the tree's files.
                self._process = subprocess.Popen(
                    [python, *flags, _BOOT, str(theirs.fileno())],
                    cwd="/",
                    env={name: value for name, value in variables.items() if name != "PYTHONPATH"},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            on_failure.callback(self._process.wait)
            on_failure.callback(self._process.kill)
            self.import_roots = self._wait_until_ready(order)
            on_failure.pop_all()

    def _wait_until_ready(self, order: WarmUp) -> list[str]:
        assert self._process.stdout is not None
        line = b""
        with self._process.stdout as output, self._socket.makefile("rb") as reader:
            with contextlib.suppress(ConnectionError):  # its output will say why
                self._socket.sendall(codec.encode(order) + b"\n", _NO_SIGNAL)
            said = self._read_until_answer(output.fileno())
            with contextlib.suppress(ConnectionError):
                line = reader.readline()
        answer = codec.Decoder[Ready | BadPreload](Ready | BadPreload).decode_or_none(line)
        if isinstance(answer, Ready):
            return answer.import_roots
        if answer is not None:
            raise CannotPreload(answer.why)
        last_line = said.decode(errors="replace").strip().rpartition("\n")[2]
        raise CannotWarmUp(last_line or f"the warm process ended with status {self._process.wait()}")

    def _read_until_answer(self, output: int) -> bytes:
        """A module may print as it is imported, and a process that it starts may keep the pipe open."""
        said = b""
        with selectors.DefaultSelector() as selector:
            for source in (output, self._socket):
                selector.register(source, selectors.EVENT_READ)
            while output in [key.fd for key, _ in selector.select()] and (data := os.read(output, 2**16)):
                said = (said + data)[-4096:]
        return said

    def start_supervisor(self, connection: int, output: int) -> None:
        """If the warm process has gone or is out of date, the connection ends without an answer."""
        with self._closing, contextlib.suppress(ConnectionError):
            if self._socket.fileno() >= 0:
                socket.send_fds(self._socket, [b"j"], [connection, output], _NO_SIGNAL)

    def retire(self) -> None:
        """It ends once its last job has."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def close(self) -> None:
        """When it has no job left."""
        self._process.kill()
        self._process.wait()
        with self._closing:
            self._socket.close()
