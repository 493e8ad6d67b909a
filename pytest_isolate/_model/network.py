"""What tests can reach."""

from pytest_isolate._model.levels import Mechanism

ALLOWED_PROPERTY = "isolation.network.allowed"
NO_LOOPBACK = "tests cannot use loopback"


def has_loopback(network: Mechanism) -> bool:
    return "loopback" not in network.losses
