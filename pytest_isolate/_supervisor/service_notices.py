"""What is said about the allowed services, on standard error so that no output option hides it."""

from pytest_isolate._model import display
from pytest_isolate._model.levels import Mechanism
from pytest_isolate._model.network import has_loopback
from pytest_isolate._sandbox.network.services import Services, describe_outages

# With the marker alone there is a sandbox for each test, and once is enough.
_said: set[str] = set()


def say_at_start(services: Services, network: Mechanism) -> None:
    lines = [
        f"warning: allowing {one} opens the whole host, as tests can start containers through it"
        for one in services.engines()
    ]
    if not has_loopback(network):
        closed = ", ".join(str(one) for one in services.endpoints if str(one) not in network.allowed)
        lines += [f"{closed} cannot be opened here: {network.reason}"] if closed else []
    _say_once([*lines, *describe_outages(services)])


def say_after_failure(services: Services) -> None:
    """A service may have gone down during the run."""
    services.probe_again()
    _say_once(describe_outages(services))


def _say_once(lines: list[str]) -> None:
    for line in lines:
        if line not in _said:
            _said.add(line)
            display.say(display.printable(line))
