"""A pytest that starts inside the walls: an xdist worker, or one under `run`."""

import functools
import os

import pytest

from pytest_isolate._linux import descriptors
from pytest_isolate._model.catalogue import CONNECTION_VARIABLE
from pytest_isolate._plugins import rerunfailures
from pytest_isolate._pytest_api import pytest_private
from pytest_isolate._session import session
from pytest_isolate._standalone import threads


def join(config: pytest.Config, control_folder: str) -> None:
    descriptors.open_standard_streams()
    is_worker = pytest_private.is_xdist_worker()
    # The pipes and sockets that a worker has this early are its connection to the controller.
    foreign = {number for number in descriptors.listing() if number > 2 and descriptors.is_stream(number)}
    if is_worker and (connection := os.environ.pop(CONNECTION_VARIABLE, None)):
        foreign.discard(int(connection))
        config.pluginmanager.register(rerunfailures.ControllersConnection(int(connection)))
    config.add_cleanup(functools.partial(threads.limit_wait_at_exit, threads.running(), lambda: None))
    session.join(config, control_folder, is_worker, foreign if is_worker else set())
