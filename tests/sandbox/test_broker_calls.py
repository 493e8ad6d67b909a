"""A call that the broker carries out behaves as the kernel's own: it happens once, and ends when it returns."""

import pytest
from helpers.hosts import on

BEFORE_LINUX_5_19 = "from pytest_isolate._linux import seccomp\nseccomp._WAIT_KILLABLE = 0\n"


def test_the_broker_holds_no_file_that_a_test_has_closed(locked_down):
    locked_down.tests("""
    import fcntl
    def test_program():
        for number in range(40):
            with open(f"program{number}", "w") as file: file.write("#!/bin/sh")
            os.chmod(file.name, 0o755)
            with open(file.name, "a"): pass
            os.waitpid(os.posix_spawn(file.name, [file.name], {}), 0)
    def test_lock():
        os.mknod("lock")
        with open("lock") as other:
            for _ in range(200):
                descriptor = os.open("lock", os.O_RDWR)
                fcntl.flock(descriptor, fcntl.LOCK_EX), os.close(descriptor)
                fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB), fcntl.flock(other, fcntl.LOCK_UN)
    """)
    locked_down.isolated().expect(0, passed=2)


@pytest.mark.parametrize("kernel", ["", BEFORE_LINUX_5_19], ids=["new", "old"])
def test_no_signal_fails_a_call_or_has_it_done_twice(locked_down, kernel):
    on(locked_down, kernel).tests("""
    import socket
    def test_under_a_timer():
        before, ticks = os.listdir("/proc/self/fd"), []
        signal.signal(signal.SIGALRM, lambda *_: ticks.append(1))
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        for _ in range(150):
            os.mkdir("a"), open("a/b", "x").close(), os.utime("a/b"), os.chown("a/b", -1, os.getgid())
            os.link("a/b", "a/c"), os.rename("a/c", "a/d"), os.remove("a/b"), os.remove("a/d"), os.rmdir("a")
            with socket.socket() as server:
                server.bind((socket.gethostbyname("localhost"), 0)), server.listen()
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert ticks and os.listdir("/proc/self/fd") == before
    """)
    locked_down.isolated().expect(0, passed=1)
