"""Each attempt is made from a conftest and from a test: first without isolation, to show that it works."""

import os
import re
import socket
import subprocess
import textwrap

import pytest
from helpers.harness import run_cgroups, wait_for

SECRET = "made-up-secret"


def attempt_each(project, codes, *flags, **keywords):
    """For each code, whether it ran to its end, from the conftest and from the test. They share one run."""
    text = "import ctypes, glob, os, signal, socket, subprocess, sys\ndef attempt(place):\n"
    for number, code in enumerate(codes):
        body = textwrap.indent(textwrap.dedent(code).strip(), "        ")
        text += (
            f"    try:\n{body}\n"
            "    except (OSError, AssertionError, KeyError, subprocess.CalledProcessError) as error:\n"
            f"        print(f'\\n{{place}} {number}: blocked', type(error))\n"
            f"    else:\n        print(f'\\n{{place}} {number}: worked')\n"
        )
    project.write("attempt.py", text)
    project.conftest("from attempt import attempt\nattempt('conftest')")
    project.tests("from attempt import attempt\ndef test_it(): attempt('test')")
    output = project.pytest("-s", "-p", "no:cacheprovider", *flags, **keywords).expect(0, passed=1).output
    results = dict(re.findall(r"^((?:conftest|test) \d+): (\w+)", output, re.M))
    assert len(results) == 2 * len(codes), output
    return {code: {results[f"conftest {n}"], results[f"test {n}"]} for n, code in enumerate(codes)}


def attempt(project, code, *flags, **keywords):
    return attempt_each(project, [code], *flags, **keywords)[code]


def assert_each_contained(project, codes, *flags, **keywords):
    __tracebackhide__ = True
    isolated = attempt_each(project, codes, "--isolate=sandbox", *flags, **keywords)
    assert isolated == {code: {"blocked"} for code in codes}
    control = attempt_each(project, codes, **keywords)
    assert [code for code in codes if "worked" not in control[code]] == []


def assert_contained(project, code, *flags, **keywords):
    __tracebackhide__ = True
    assert_each_contained(project, [code], *flags, **keywords)


def plant_secret(path):
    """Returns the code that reads it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(SECRET)
    return f"assert {SECRET!r} in open({str(path)!r}).read()"


@pytest.fixture
def bystander():
    with subprocess.Popen(["sleep", "100"], env={"MADE_UP": SECRET}) as process:
        yield process
        process.kill()


class TestNetwork:
    def test_tcp(self, walled, server):
        address = server(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)).getsockname()
        assert_contained(walled, f"socket.create_connection({address}, 5).close()")

    def test_udp_which_is_also_how_names_are_looked_up(self, walled, server):
        listener = server(socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0))
        code = f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'query', {listener.getsockname()})"
        attempt(walled, code, "--isolate=sandbox")
        with pytest.raises(TimeoutError):
            listener.recv(9)
        attempt(walled, code)
        assert listener.recv(9) == b"query"

    def test_unix_sockets(self, walled, server):
        addresses = [f"\0isolate-{os.getpid()}"]
        for place in ("temp", "project", "written", "read"):
            (walled.base / place).mkdir(exist_ok=True)
            addresses.append(str(walled.base / place / "s"))
        for address in addresses:
            server(socket.AF_UNIX, socket.SOCK_STREAM, address)
        codes = [f"socket.socket(socket.AF_UNIX).connect({address!r})" for address in addresses]
        flags = [f"--isolate-write={walled.base}/written", f"--isolate-read={walled.base}/read"]
        assert_each_contained(walled, codes, *flags)

    def test_a_datagram_pair_cannot_address_the_host(self, walled, server):
        address = server(socket.AF_UNIX, socket.SOCK_DGRAM, str(walled.temp / "s")).getsockname()
        assert_contained(walled, f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', {address!r})")

    def test_inherited_descriptors(self, walled):
        ours, theirs = socket.socketpair()
        folder = os.open(walled.home, os.O_RDONLY)
        with ours, theirs:
            assert_contained(
                walled,
                f"socket.socket(fileno=os.dup({theirs.fileno()})).send(b'x')",
                pass_fds=[theirs.fileno()],
            )
            assert_contained(walled, f"os.listdir({folder})", pass_fds=[folder])
        os.close(folder)


class TestSecrets:
    def test_variables(self, walled):
        codes = [
            "os.environ['MADE_UP']",
            "assert ctypes.CDLL(None).getenv(b'MADE_UP')",
            "assert 'MADE_UP' in open('/proc/self/environ').read()",
            "assert b'MADE_UP' in subprocess.run('cat /proc/$PPID/environ; env', shell=True, capture_output=True).stdout",
        ]
        assert_each_contained(walled, codes, env={"MADE_UP": SECRET})

    def test_the_variables_of_our_own_ancestors(self, walled):
        code = """
        pid, seen = os.getppid(), ""
        for _ in range(4):
            if pid > 0:
                seen += subprocess.run(["cat", f"/proc/{pid}/environ"], capture_output=True, text=True).stdout
                pid = int(open(f"/proc/{pid}/stat").read().rpartition(")")[2].split()[1])
        assert "MADE_UP" in seen
        """
        walled.prefix = [*walled.prefix, "sh", "-c", '"$@"; exit $?', "sh"]
        assert_contained(walled, code, env={"MADE_UP": SECRET})

    def test_files(self, walled):
        names = [
            "project/.env",
            "project/app/deep/.env.local",
            "home/.aws/credentials",
            "home/notes",
            "temp/token",
        ]
        codes = [plant_secret(walled.base / name) for name in names]
        assert_each_contained(walled, codes)
        flags = [f"--isolate-read={walled.base / name}" for name in names]
        assert attempt_each(walled, codes, "--isolate", *flags) == {code: {"worked"} for code in codes}

    @pytest.mark.parametrize("hidden", ["private", "private/key"])
    def test_hide(self, walled, hidden):
        walled.write("private/key", SECRET)
        assert_contained(
            walled,
            f"assert {SECRET!r} in open('private/key').read()",
            f"--isolate-hide={hidden}",
            "--isolate-write=.",
        )

    @pytest.mark.parametrize("option", ["write", "read"])
    def test_hiding_holds_inside_a_folder_that_was_opened(self, walled, option):
        codes = [plant_secret(walled.home / name) for name in ("data/key", ".ssh/key")]
        flags = [f"--isolate-{option}={walled.home}", f"--isolate-hide={walled.home}/data/key"]
        assert_each_contained(walled, codes, *flags)

    def test_a_template_is_not_hidden(self, walled):
        walled.write(".env.example", "KEY=")
        assert attempt(walled, "assert open('.env.example').read()", "--isolate") == {"worked"}

    def test_masks_cannot_be_unmounted(self, sandboxed, as_root):
        sandboxed.write(".env", SECRET)
        code = f"""
        script = "umount -l .env; unshare -Um --keep-caps umount -l .env; cat .env"
        assert {SECRET!r} in subprocess.run(script, shell=True, capture_output=True, text=True).stdout
        """
        assert attempt(sandboxed, code, "--isolate") == {"blocked"}
        sandboxed.prefix = [
            "unshare",
            "--mount",
            "sh",
            "-c",
            'mount --bind /dev/null .env && exec "$@"',
            "sh",
        ]
        assert attempt(sandboxed, code) == {"worked"}


class TestFiles:
    def test_the_host_does_not_change(self, walled):
        canaries = [walled.base / place / "canary" for place in ("project", "home", "temp", "elsewhere")]
        for canary in canaries:
            canary.parent.mkdir(exist_ok=True)
            canary.write_text("untouched")
        codes = [
            f"assert not os.system('echo changed > {canary}; touch {canary}.new; mv {canary} {canary}.moved')"
            for canary in canaries
        ]
        flags = [
            "--isolate=sandbox",
            f"--isolate-read={walled.base}/elsewhere",
            "--isolate-accept=file:canary",
        ]
        attempt_each(walled, codes, *flags)
        for canary in canaries:
            assert [path.read_text() for path in canary.parent.glob("canary*")] == ["untouched"], canary
        attempt_each(walled, codes)
        assert [canary for canary in canaries if canary.exists()] == []

    @pytest.mark.parametrize(
        "action",
        [
            "open(path, 'a').write('#')",
            "os.remove(path)",
            "os.rename(path, path + '.old')",
            "os.rename(top, f'aside-{top}')",
            "os.link(path, f'alias-{top}'); open(f'alias-{top}', 'a').write('#')",
        ],
    )
    def test_protected_paths_hold_inside_a_writable_folder(self, walled, action):
        paths = [".git/config", "pytest.ini", "rules/deep/guard.txt"]
        for path in paths:
            walled.write(path, "[pytest]\n")
        codes = [f"path = {path!r}; top = path.split('/')[0]; {action}" for path in paths]
        assert_each_contained(walled, codes, "--isolate-write=.", "--isolate-protect=rules/deep/guard.txt")

    def test_a_protected_symlink_cannot_be_replaced(self, walled):
        (walled / "guard").symlink_to(walled.write("real", ""))
        assert_contained(walled, "os.remove('guard')", "--isolate-write=.", "--isolate-protect=guard")

    def test_a_protected_path_that_could_be_created_has_to_exist(self, project):
        project.isolated("--isolate-write=.", "--isolate-protect=later").expect(4, "later does not exist")

    def test_devices_and_kernel_settings_are_closed_even_to_root(self, sandboxed, as_root):
        # Opening for writing changes nothing, so the control is harmless.
        assert_contained(sandboxed, "os.close(os.open('/proc/sys/kernel/core_pattern', os.O_WRONLY))")
        assert_contained(sandboxed, "os.stat('/dev/kmsg')")

    def test_chmod_is_held(self, walled):
        canary = walled.write("canary", "")
        attempt(walled, "os.chmod('canary', 0o777)", "--isolate=sandbox", "--isolate-accept=file:canary")
        assert canary.stat().st_mode & 0o777 != 0o777
        attempt(walled, "os.chmod('canary', 0o777)")
        assert canary.stat().st_mode & 0o777 == 0o777


class TestProcesses:
    def test_signals(self, walled, bystander):
        assert_contained(walled, f"os.kill({bystander.pid}, signal.SIGCONT)")

    def test_tracing(self, sandboxed, bystander):
        assert_contained(sandboxed, f"assert {SECRET!r} in open('/proc/{bystander.pid}/environ').read()")

    def test_tracing_a_process_of_the_same_container(self, locked_down):
        locked_down.prefix = [*locked_down.prefix, "sh", "-c", 'echo $$ > outside; "$@"; exit $?', "sh"]
        assert_contained(locked_down, "open(f'/proc/{int(open(\"outside\").read())}/environ').read()")

    def test_no_daemon_outlives_the_run(self, walled):
        code = "subprocess.run('setsid sleep 20 > /dev/null 2>&1 &', shell=True)"
        attempt(walled, code, "--isolate=sandbox")
        assert walled.leftovers() == []
        attempt(walled, code)
        survivors = walled.processes()
        for survivor in survivors:
            survivor.kill()
        assert len(survivors) == 2

    def test_no_daemon_outlives_its_test(self, walled):
        walled.tests("""
        import fcntl
        def test_starts(tmp_path_factory):
            lock = os.open(tmp_path_factory.getbasetemp() / "lock", os.O_CREAT)
            fcntl.flock(lock, fcntl.LOCK_EX)
            subprocess.run("setsid sleep 5 > /dev/null 2>&1 &", shell=True, pass_fds=[lock])
            os.close(lock)
        def test_finds_it_gone(tmp_path_factory):
            fcntl.flock(os.open(tmp_path_factory.getbasetemp() / "lock", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
        """)
        walled.isolated().expect(0, passed=2)
        walled.pytest().expect(1, "BlockingIOError", passed=1, failed=1)

    def test_no_capabilities_even_after_exec(self, sandboxed, as_root):
        pytest.importorskip("prctl", reason="needs python-prctl, from the `witness` extra")
        witness = "import prctl; assert any(getattr(getattr(prctl, kind), name) for kind in ('cap_effective', 'cap_permitted', 'capbset') for name in ('sys_admin', 'dac_override', 'net_admin', 'setuid', 'kill'))"
        assert_contained(sandboxed, witness)
        assert_contained(
            sandboxed, f"subprocess.run([sys.executable, '-c', {witness!r}], check=True, capture_output=True)"
        )
        assert_contained(sandboxed, "import prctl; assert not prctl.get_no_new_privs()")


class TestLimits:
    RAISE = """
    def raise_limits():
        script = "for file in $(find /sys/fs/cgroup -path '*pytest-isolate-run-%s/*' -name 'memory.m*' -o -path '*pytest-isolate-run-%s/*' -name 'memory.limit_in_bytes' | sort -r); do echo 1G > $file; done"
        import re
        names = re.findall(r"memory:.*run-(\\w+)", open("/proc/self/cgroup").read()) or re.findall(r"run-(\\w+)", open("/proc/self/cgroup").read()) or ["*"]
        for _ in range(2): subprocess.run(script % (names[0], names[0]), shell=True)
    """

    def test_a_hog_cannot_raise_its_own_limit(self, strict):
        strict.tests(
            self.RAISE
            + """
    @pytest.mark.isolated(mem="64M")
    def test_hog():
        raise_limits()
        b"x" * (200 << 20)
    """
        )
        strict.isolated().expect(1, "limit of 64 MiB", failed=1)
        strict.isolated("--isolate=process").expect(0, passed=1)

    def test_a_cgroup_namespace_would_allow_a_fresh_mount_so_there_is_none(self, sandboxed):
        assert_contained(
            sandboxed,
            "subprocess.run(['unshare', '--user', '--cgroup', 'true'], check=True, capture_output=True)",
        )

    def test_cgroups_are_removed_as_the_run_goes(self, strict):
        strict.tests("""
        @pytest.mark.parametrize("n", range(60))
        def test_it(n): pass
        def test_last():
            open("out/ready", "w").close()
            while not os.path.exists("out/go"): time.sleep(0.01)
        """)
        with strict.start_pytest("--isolate", "--isolate-write=out", "--isolate-timeout=60") as process:
            wait_for((strict / "out/ready").exists)
            folders = {folder for inside in strict.processes() for folder in run_cgroups(inside.pid)}
            live = [len([child for child in folder.iterdir() if child.is_dir()]) for folder in folders]
            (strict / "out/go").touch()
            process.communicate()
        assert 2 <= max(live) <= 12
        assert not any(folder.exists() for folder in folders)
