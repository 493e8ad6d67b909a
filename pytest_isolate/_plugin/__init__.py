"""The caller: pytest's options and hooks. This entry point is kept small because pytest rewrites it."""

from pytest_isolate import _unrewritten

with _unrewritten():
    from pytest_isolate._plugin.hooks import (  # noqa: F401
        pytest_addoption,
        pytest_cmdline_main,
        pytest_collection_finish,
        pytest_configure,
        pytest_load_initial_conftests,
        pytest_load_initial_conftests_outer,
        pytest_sessionstart,
    )
