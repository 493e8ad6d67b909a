"""A child's events that need not wake the session, in shared memory so that they outlast a crash."""

import mmap

_LENGTH_BYTES = 2


class Outbox:
    """One serves all children, as only one of them runs a test at a time. Make it before their fork."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, mmap.PAGESIZE)

    def hold(self, frames: bytes) -> bool:
        """In place of what it held. Returns False if they do not fit."""
        if (end := _LENGTH_BYTES + len(frames)) > mmap.PAGESIZE:
            return False
        self._memory[:end] = len(frames).to_bytes(_LENGTH_BYTES) + frames
        return True

    def held(self) -> bytes:
        return self._memory[_LENGTH_BYTES : _LENGTH_BYTES + int.from_bytes(self._memory[:_LENGTH_BYTES])]
