"""The process that `pytest_isolate.run` starts for each job. Its argument is the socket to the caller."""

import os
import signal
import socket
import sys

from pytest_isolate._cli import main, run
from pytest_isolate._model import options
from pytest_isolate._protocol import codec
from pytest_isolate._protocol.job_messages import JobRequest
from pytest_isolate._supervisor.result.result_file import Caller, ResultFile


def serve(descriptor: int, warm_process: int = 0, interpreter: run.Interpreter | None = None) -> int:
    # The thread that started us may have had signals blocked, and the command would inherit that.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with socket.socket(fileno=descriptor) as connection, connection.makefile("rb") as reader:
        connection.setblocking(True)
        connection.set_inheritable(False)
        request = codec.Decoder[JobRequest](JobRequest).decode(reader.readline())
        if request.variables is not None:
            os.environ.clear()
            os.environ.update(request.variables)
        result_file = ResultFile(
            Caller(request.caller, connection, request.caller_folder, warm_process or request.caller)
        )
        with result_file.covering_failures():
            here = main.enter_folder(request.folder)
            settings = [*options.from_variables(os.environ, here), *request.settings]
            return run.execute(
                settings,
                request.program,
                here,
                result_file,
                interpreter=interpreter if request.may_start_warm else None,
            )


if __name__ == "__main__":
    main.collect_garbage_rarely()
    sys.exit(main.with_errors_reported(lambda: serve(int(sys.argv[1]))))
