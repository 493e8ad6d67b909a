"""Where there are no mounts, --isolate-layer=. runs on a copy, and gives what a layer gives."""

import contextlib
import json
import os
import sqlite3
import subprocess
import sys

from helpers.harness import COMMAND

from pytest_isolate._sandbox.files import copy_paths

LAYER = "--isolate-layer=."
FINDER = """
import sys
from importlib.util import spec_from_file_location
class Finder:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name == "mapped": return spec_from_file_location(name, {!r})
sys.meta_path.append(Finder)
"""


def install_editable(project):
    """In an environment inside the project: one package by a path, and one by a finder."""
    environment = project / ".venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    (packages,) = environment.glob("lib/*/site-packages")
    project.write("src/plain/__init__.py", "VALUE = 'base'\n")
    mapped = project.write("lib/other_name/__init__.py", "VALUE = 'base'\n")
    (packages / "finder.py").write_text(FINDER.format(str(mapped)))
    (packages / "editable.pth").write_text(f"{project / 'src'}\nimport finder\n")
    return environment / "bin/python"


def test_old_files_change_for_the_run_alone(walled):
    for name in ("edited", "removed", "build/old", "kept/old", "guarded/old", ".git/HEAD", "../beside/file"):
        walled.write(name, "old")
    walled.write(".env", "made-up secret")
    (walled / "whole").symlink_to(walled / "edited")
    walled.tests("""
    import pathlib, shutil, socket
    HERE = pathlib.Path(__file__).parent
    def test_changes():
        (HERE / "whole").write_text("newer"), os.utime("edited", (1, 1)), os.remove("removed")
        assert (os.stat("edited").st_size, os.stat("edited").st_mtime) == (5, 1)
        shutil.rmtree("build")
        open("kept/old", "w").write("new")
        pathlib.Path("program").write_text("#!/bin/sh"), os.chmod("program", 0o755)
        subprocess.run("./program", check=True), os.remove("program")
        with socket.create_server("s", family=socket.AF_UNIX), socket.socket(socket.AF_UNIX) as client:
            client.connect("s"), os.remove("s")
    def test_walls():
        assert (open(".env").read(), open("../beside/file").read(), open(".git/HEAD").read()) == ("", "old", "old")
        for name in (".git/HEAD", "guarded/old", "guarded/new", "pytest.ini", "../beside/file"):
            with pytest.raises(OSError): open(name, "w")
        with pytest.raises(OSError): os.rename("guarded", "aside")
    def test_fails(): assert not __file__
    """)
    before = walled.snapshot()
    flags = ["--isolate-write=kept", "--isolate-protect=guarded", "--isolate-read=../beside", "--tb=native"]
    run = walled.isolated(LAYER, *flags, walled / "test_it.py")
    run.expect(1, f'File "{walled / "test_it.py"}"', "3 files: build, edited, removed", passed=2, failed=1)
    assert "scratch" not in run.output + (walled / "r.xml").read_text()
    assert walled.snapshot() == before | {"project/kept/old": b"new"}
    assert (walled / ".pytest_cache/v/cache/lastfailed").exists() and not walled.leftovers()


def test_imports_of_an_editable_install_lead_into_the_copy(locked_down):
    python = install_editable(locked_down)
    locked_down.write(".env", "made-up secret")
    show = "import plain, mapped; print('got', plain.VALUE, mapped.VALUE)"
    locked_down.run(python, "-c", show).expect(0, "got base base")
    script = f"""
        for package in src/plain lib/other_name; do echo "VALUE = 'copied'" > $package/__init__.py; done
        touch src/plain/added.py lib/other_name/added.py
        {python} -c "import plain.added, mapped.added; {show}" && {python} -I -c "{show}"
        test -L .venv && test -L .env && echo "in $(pwd -P)."
    """
    before = locked_down.snapshot()
    run = locked_down.run(COMMAND, "run", LAYER, "--isolate-json=../temp/r.json", "--", "sh", "-ec", script)
    run.expect(0, "got copied copied\ngot copied copied\n", f"in {locked_down.path}.")
    assert json.loads((locked_down.temp / "r.json").read_text())["changed_files"] == [
        f"{package}/{name}.py"
        for package in ("lib/other_name", "src/plain")
        for name in ("__init__", "added")
    ]
    assert locked_down.snapshot() == before


def test_what_a_plugin_put_among_the_modules_is_left_asleep(walled):
    walled.write("sleeper.py", "print('awake'.upper(), file=__import__('sys').__stderr__)")
    lazy = """
    import importlib.util, sys, types
    spec = importlib.util.spec_from_file_location(__name__ + "_lazy", "sleeper.py")
    spec.loader = importlib.util.LazyLoader(spec.loader)
    spec.loader.exec_module(sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec)))
    class LikeCffi:
        __slots__, __class__ = (), types.ModuleType
    sys.modules[__name__ + "_lib"] = LikeCffi()
    """
    walled.write("early.py", lazy)
    walled.write("late.py", lazy)
    walled.tests(
        "def test_it(): import late\ndef test_wakes(): import late; sys.modules['late_lazy'].__name__"
    )
    flags = [LAYER, "-s", "-o", "pythonpath=.", "-p", "early"]
    assert walled.isolated(*flags).expect(0, passed=2).output.count("AWAKE") == 1


def test_a_plugin_of_the_project_agrees_with_itself_on_where_it_is(walled):
    walled.write("own/__init__.py", "HERE = __path__[0]\nALL = [HERE]\ndef outer(): return lambda: None")
    data = walled.write("own/data", "old")
    walled.tests("""
    import importlib.resources, pathlib, own
    def test_it():
        code_files = {own.outer.__code__.co_filename, own.outer().__code__.co_filename}
        assert {own.__file__, own.__spec__.origin, *code_files} == {f"{own.__path__[0]}/__init__.py"}
        assert own.HERE == own.ALL[0] == own.__path__[0]
        pathlib.Path("own/data").write_text("new")
        assert (importlib.resources.files(own) / "data").read_text() == "new"
    """)
    walled.isolated(LAYER, "-o", "pythonpath=.", "-p", "own").expect(0, passed=1)
    assert data.read_text() == "old"


def test_imports_need_nothing_that_a_test_has_replaced(locked_down):
    locked_down.write("own/inner/__init__.py", "")
    (locked_down.base / "project/link").symlink_to("own/../own")
    locked_down.tests(f"""
    def test_it(monkeypatch):
        sys.path.append({str(locked_down / "link")!r})
        with monkeypatch.context() as patch:
            for name in ("path.abspath", "path.realpath", "path.dirname", "readlink", "lstat", "stat"):
                patch.setattr("os." + name, None)
            import inner, wsgiref.types
        assert inner.__file__ == os.path.abspath("own/inner/__init__.py")
    """)
    locked_down.isolated(LAYER, "--assert=plain").expect(0, passed=1)


def test_a_test_whose_id_holds_a_path_is_run_again_as_failed(locked_down):
    locked_down.tests(
        "@pytest.mark.parametrize('path', [__file__, 'a', ''])\ndef test_it(path): assert not path"
    )
    locked_down.isolated(LAYER).expect(1, failed=2, passed=1)
    locked_down.isolated(LAYER, "--last-failed").expect(1, failed=2)


def test_the_root_is_taken_out_of_a_stream_wherever_it_is_cut():
    text = b"at /tmp/copy/p/a.py and /tmp/other, /tmp/co"
    for cut in range(len(text)):
        passed_on = copy_paths.without_root([text[:cut], text[cut:]], b"/tmp/copy")
        assert b"".join(passed_on) == b"at /p/a.py and /tmp/other, /tmp/co"


def test_coverage_names_the_projects_own_files(locked_down):
    source = locked_down.write("src/lib.py", "def one():\n    return 1\ndef two():\n    return 2\n")
    locked_down.write("pytest.ini", "[pytest]\npythonpath = src\n")
    locked_down.tests("import lib\ndef test_one(): lib.one()\ndef test_two(): lib.two()")
    flags = [LAYER, "-p", "pytest_cov.plugin", "--cov=src", "--cov-report=xml", "--cov-report=term"]

    def measured():
        with contextlib.closing(sqlite3.connect(locked_down / ".coverage")) as data:
            return [path for (path,) in data.execute("select path from file")]

    locked_down.isolated(*flags, "-k", "one").expect(0, "75%")
    workers = ["-p", "xdist.plugin", "-n1"]
    locked_down.isolated(*flags, *workers, "-k", "two", "--cov-append").expect(0, "100%")
    assert measured() == [str(source)]
    assert f"<source>{source.parent}</source>" in (locked_down / "coverage.xml").read_text()
    os.remove(locked_down / ".coverage")
    around = ["coverage", "run", "--source=src", "-m", "pytest", "--isolate", LAYER]
    locked_down.run(*around).expect(0, passed=2)
    locked_down.run("coverage", "report", "--fail-under=100").expect(0)
    assert measured() == [str(source)]
