"""Modules of the standard library as they were before any fixture ran.

A wide fixture that freezes the clock, fakes the file system or blocks sockets stays in force while we attend
to its tests. Such tools replace a module's attributes, or any reference to them that they find among another
module's globals. Neither reaches into these copies.
"""

import _socket
import os
import select
import time
from types import SimpleNamespace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import _socket as socket
else:
    os, select, socket, time = (SimpleNamespace(**vars(module)) for module in (os, select, _socket, time))

__all__ = ["os", "select", "socket", "time"]
