"""Every use of a private API of pytest or pluggy. `required` lists the names, and checks them at start-up."""

# ruff: noqa: F403
from pytest_isolate._pytest_api.pytest_private.capture import *
from pytest_isolate._pytest_api.pytest_private.config import *
from pytest_isolate._pytest_api.pytest_private.fixtures import *
from pytest_isolate._pytest_api.pytest_private.hooks import *
from pytest_isolate._pytest_api.pytest_private.reports import *
from pytest_isolate._pytest_api.pytest_private.required import *
