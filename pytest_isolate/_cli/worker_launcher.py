"""What xdist starts in place of a private worker. It asks for the real one, and ends as that did."""

import argparse
import contextlib
import os
import signal
import socket
import sys

from pytest_isolate._linux import descriptors, libc, processes
from pytest_isolate._model import display
from pytest_isolate._model.errors import EXIT_FAULT
from pytest_isolate._protocol import codec, packets
from pytest_isolate._protocol.worker_messages import Command, StartWorker, WorkerAnswer, WorkerEnded


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--socket", required=True)
    parser.add_argument("--port", type=int)
    parser.add_argument("--coverage-file", action="append", default=[])
    parser.add_argument("command", nargs=argparse.REMAINDER)
    return parser.parse_args()


def _request(given: argparse.Namespace, supervisor: packets.PacketSocket) -> None:
    command = Command(given.command, dict(os.environ), os.getcwd(), os.umask(0))
    with contextlib.ExitStack() as closing:
        file = closing.enter_context(open(libc.memory_file("command"), "wb"))
        file.write(codec.encode(command))
        file.seek(0)
        passed = [0, 1, 2, file.fileno()]
        if given.port:
            passed.append(closing.enter_context(socket.create_connection(("127.0.0.1", given.port))).fileno())
        supervisor.send(StartWorker(given.coverage_file), passed)


def main() -> int:
    # The supervisor sends these to the worker itself.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT])
    given = _parse()
    with socket.socket(socket.AF_UNIX, packets.kind()) as connection:
        connection.connect(given.socket)
        supervisor = packets.PacketSocket(connection, WorkerAnswer)
        _request(given, supervisor)
        # xdist learns of a worker's death from the end of these pipes.
        descriptors.disconnect([0, 1])
        answer = (supervisor.next() or packets.Packet(None, None, [])).message
    if isinstance(answer, WorkerEnded):
        processes.end_with(answer.wait_status)
    display.say(f"cannot start a private worker: {getattr(answer, 'why', 'the supervisor did not answer')}")
    return EXIT_FAULT


if __name__ == "__main__":
    sys.exit(main())
