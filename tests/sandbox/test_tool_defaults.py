"""Under --isolate and the marker, everyday tools find their settings. `run` gives them none."""

import os
import tarfile


def test_certificates_caches_back_ends_and_git_identity(walled):
    home = walled.home
    for name in ("company/ca.pem", "company/key", "models/weights", "models/token", "notes"):
        walled.write(home / name, "made-up")
    walled.write(home / "identity", '[user]\nname = "Zoë \\"Z\\" Tester"\nemail = z@example.invalid\n')
    walled.write(home / ".gitconfig", "[include]\npath = identity\n[github]\ntoken = made-up\n")
    walled.environment |= {
        "SSL_CERT_FILE": f"{home}/company/ca.pem",
        "HF_HOME": f"{home}/models",
        "TIKTOKEN_CACHE_DIR": str(home),
        "MPLBACKEND": "agg",
    }
    walled.tests(f"""
        pytestmark = pytest.mark.isolated
        def read(path): return subprocess.run(["cat", path], capture_output=True).stdout
        def test_certificate(): assert read(os.environ["SSL_CERT_FILE"]) and not read("{home}/company/key")
        def test_back_end(): assert os.environ["MPLBACKEND"] == "agg"
        def test_cache():
            assert read(os.environ["HF_HOME"] + "/weights")
            assert not read("{home}/models/token") and not read("{home}/notes")
            with open("{home}/models/lock", "w"): os.remove("{home}/models/lock")
        def test_identity(tmp_path):
            def git(command): return subprocess.check_output(["git", *command.split()], cwd=tmp_path, text=True)
            git("init -q"), git("-c user.useConfigOnly=true commit --allow-empty -m First")
            assert git("log --format=%an") == 'Zoë "Z" Tester\\n' and "made-up" not in git("config --list")
            git("config user.name Local"), git("commit --allow-empty -m Second")
            assert git("log -1 --format=%an") == "Local\\n"
    """)
    assert ".gitconfig" not in walled.isolated().expect(0, passed=4).output
    assert ".gitconfig" not in walled.pytest().expect(0, passed=4).output
    walled.command("run", "--", "pytest").expect(1, failed=4)


def test_root_unpacks_another_users_archive(as_root, walled):
    member = tarfile.TarInfo("notes.txt")
    member.uid = member.gid = 1234
    with tarfile.open(walled / "release.tar", "w") as archive:
        archive.addfile(member)
    walled.prefix = ["0" if word == "1000" else word for word in walled.prefix]
    walled.tests("""
        def test_it(tmp_path):
            assert "CapEff:\\t0000000000000000" in open("/proc/self/status").read()
            command = ["tar", "-xf", "release.tar", "-C", tmp_path]
            assert subprocess.call(command) == 0 and subprocess.call(command, env={}) != 0
    """)
    walled.isolated().expect(0, passed=1)


def test_a_marked_test_sees_what_its_wide_fixtures_put_in_the_temp_folder(walled):
    walled.tests("""
        import pathlib, tempfile, unittest
        TEMP = pathlib.Path(tempfile.gettempdir())
        def read(path): return subprocess.run(["cat", path], capture_output=True).stdout

        @pytest.fixture(scope="session")
        def others():
            folder = tempfile.mkdtemp(prefix="others")
            os.environ["OTHERS"] = folder
            pathlib.Path(folder, "key").write_text("made-up")
        def test_unmarked(others): assert read(os.environ["OTHERS"] + "/key")

        @pytest.fixture(scope="module")
        def exported():
            subprocess.run(["sh", "-c", "mkdir stranger; echo made-up > stranger/key"], cwd=TEMP, check=True)
            (TEMP / "fixed").mkdir()
            (TEMP / "fixed/one").write_text("1")
            with tempfile.TemporaryDirectory() as folder:
                pathlib.Path(folder, ".env").write_text("1")
                yield {"random": pathlib.Path(folder), "fixed": [str(TEMP / "fixed")], "all": TEMP}
                assert pathlib.Path(folder, "written").exists()

        @pytest.mark.isolated
        def test_fixture(exported):
            assert read(exported["random"] / ".env") and read(TEMP / "fixed/one")
            assert not read(TEMP / "stranger/key") and not read(os.environ["OTHERS"] + "/key")
            (exported["random"] / "written").touch()

        @pytest.mark.isolated
        class TestClass(unittest.TestCase):
            @classmethod
            def setUpClass(cls):
                descriptor, cls.path = tempfile.mkstemp()
                os.write(descriptor, b"1"), os.close(descriptor)
            def test_file(self): assert read(self.path)
    """)
    walled.pytest().expect(0, passed=3)
    assert os.path.exists(walled.temp / "stranger/key")
