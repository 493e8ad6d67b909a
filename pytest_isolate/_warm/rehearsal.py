"""Filling the caches that each job's processes would otherwise fill anew. Nothing here changes the host."""

import sys

from pytest_isolate._linux import host
from pytest_isolate._model import options
from pytest_isolate._protocol import codec, control_messages, job_messages, journal, launch_messages
from pytest_isolate._sandbox.files import environments, outputs, system_folders


def rehearse_supervisor(tree: str, variables: dict[str, str]) -> None:
    for module in (control_messages, job_messages, journal, launch_messages):
        codec.prepare(vars(module).values())
    # These compile patterns.
    options.resolve([options.Setting("session-mem", "1G", "", tree)])
    environments.needed_paths([sys.executable], variables, tree)
    outputs.from_command(["pytest"], tree)
    system_folders.parts_of(sys.prefix)
    list(system_folders.others())
    if host.is_linux():
        from pytest_isolate._sandbox.watchers import watching

        host.mounts()
        watching.obstacle()
