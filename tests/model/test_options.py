"""Options as people type them, wherever they type them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_isolate._model import options, parsing
from pytest_isolate._model.catalogue import OPTIONS, flag, variable
from pytest_isolate._model.errors import BadValue

SHOW_LIMITS = "def pytest_isolate_limits(limits): print('\\n', limits)"
EXAMPLES = {
    "mode": "strict",
    "require": "network",
    "scope": "class",
    "network": "host",
    "cgroup": "off",
    "junit": "suite",
    "workers": "private",
    "files": "fresh",
    "allow": "./db.sock",
    "fail-on": "files",
    "judge": "expected",
    "patch": "fix.diff",
    "trusted": "tests",
    "cpu-time": "2s",
    "accept": "file:two words.txt in tests",
    **dict.fromkeys(("mem", "session-mem", "session-disk", "session-output"), "1G"),
    **dict.fromkeys(("pids", "session-pids", "cpu", "session-cpu", "timeout", "session-timeout"), "7"),
    **dict.fromkeys(
        ("env", "write", "protect", "hide", "read", "layer", "json", "expect", "changes"), "thing"
    ),
}


@pytest.mark.parametrize(
    "text", ["128M", "128mb", " 128 MiB ", "0.125G", "134217728", "131_072k", "'128M'", "128\u00a0Mi"]
)
def test_sizes_are_one_limit(text):
    assert parsing.size(text) == 128 * 2**20


@pytest.mark.parametrize("text", ["90", "90s", "1.5m", "90000ms", " 1.5 MIN ", "0.025h"])
def test_durations_are_one_limit(text):
    assert parsing.duration(text) == pytest.approx(90)


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        *(
            (parsing.size, text)
            for text in ("", "256", "-1G", "1,5G", "1X", "nan", "inf", "1e99G", "9" * 5000)
        ),
        *((parsing.duration, text) for text in ("-1", "soon", "1m30s", "1e99")),
        *((parsing.count, text) for text in ("0", "1.5", "1k")),
        *((parsing.cores, text) for text in ("0", "50%")),
        *((parsing.environment_entry, text) for text in ("=x", "A,B", "A*=x")),
        (parsing.requirement, ","),
    ],
    ids=lambda value: getattr(value, "__name__", value)[:20],
)
def test_what_is_ambiguous_or_impossible_is_refused(parse, text):
    with pytest.raises(BadValue, match="expected"):
        parse(text)


@given(
    st.integers(1, 2**20),
    st.sampled_from("MGT"),
    st.sampled_from(["", "B", "iB"]),
    st.sampled_from(["", " "]),
    st.booleans(),
)
def test_any_spelling_of_a_size(number, prefix, suffix, gap, lower):
    text = f"{gap}{number}{gap}{prefix}{suffix}{gap}"
    assert parsing.size(text.lower() if lower else text) == number * 1024 ** (2 + "MGT".index(prefix))


@given(st.sampled_from(list(OPTIONS)), st.text() | st.text("0123456789._eE+-mMgGsS ,=*"))
def test_any_text_is_a_value_or_an_error_that_names_its_origin(name, text):
    try:
        policy = options.resolve([options.Setting(name, text, "somewhere", "/")])
    except BadValue as error:
        assert "for somewhere: expected" in str(error)
    else:
        assert policy.gives(name)


@pytest.mark.parametrize("name", OPTIONS)
def test_flag_variable_and_ini_key_mean_the_same(name):
    text = EXAMPLES[name]
    sources = [
        options.from_arguments([f"{flag(name)}={text}"], "/base"),
        options.from_arguments([flag(name), text], "/base"),
        options.from_variables({variable(name): text}, "/base"),
        options.from_ini(name, text, "pytest.ini", "/base"),
        [],
    ]
    expected = options.Setting("expect", "tests", "a test", "/base")
    *given_ones, default = (options.resolve([expected, *settings])[:-1] for settings in sources)
    assert all(policy == given_ones[0] != default for policy in given_ones)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        (
            "pytest.ini",
            "[pytest]\nisolate = Auto\nisolate_mem = 128 MiB\nisolate_pids = 9\nisolate_env =\n  A=1\n  'B=two words'",
        ),
        (
            "tox.ini",
            "[pytest]\r\nisolate=true\r\nisolate_mem=\"128M\"\r\nisolate_pids=9\r\nisolate_env=A=1 'B=two words'",
        ),
        (
            "setup.cfg",
            "[tool:pytest]\naddopts = --isolate --isolate-mem 128m --isolate-pids=9 --isolate-env=A=1 --isolate-env 'B=two words'",
        ),
        (
            "pyproject.toml",
            "[tool.pytest.ini_options]\nisolate = true\nisolate_mem = 134217728\nisolate_pids = 9\nisolate_env = ['A=1', 'B=two words']",
        ),
        (
            "pyproject.toml",
            "[tool.pytest]\nisolate = true\nisolate_mem = 134217728\nisolate_pids = 9\nisolate_env = ['A=1', 'B=two words']",
        ),
    ],
    ids=["pytest.ini", "tox.ini", "setup.cfg", "ini_options", "native"],
)
def test_every_config_file(project, file, text):
    if text.startswith("[tool.pytest]") and pytest.version_tuple < (9,):
        pytest.skip("needs pytest 9, which reads [tool.pytest]")
    (project / "pytest.ini").unlink()
    project.write(file, text)
    project.conftest(SHOW_LIMITS)
    project.tests("def test_it(): assert (os.environ['A'], os.environ['B']) == ('1', 'two words')")
    project.pytest("--strict-config").expect(0, "memory_bytes=134217728, pids=9", passed=1)


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        ("write", "out  # but don't touch src\nlogs # nor docs", ["out", "logs"]),
        ("env", "A=x#y 'B=one # two' C=\" #\" # D=1", ["A=x#y", "B=one # two", "C= #"]),
        ("mem", "128M  # per test", ["128M"]),
        ("mem", "# 128M", []),
    ],
)
def test_a_comment_in_an_ini_file_is_not_a_value(name, text, values):
    assert [setting.text.strip() for setting in options.from_ini(name, text, "pytest.ini", "/")] == values


def test_flag_beats_variable_beats_ini_and_lists_add_up(project):
    project.write(
        "pytest.ini",
        "[pytest]\nisolate_pids = 11\nisolate_timeout = 11\nisolate_env = A=1\naddopts = --isolate --isolate-mem=111M",
    )
    project.conftest(SHOW_LIMITS)
    project.tests("def test_it(): assert [os.environ[name] for name in 'ABC'] == ['1', '2', '3']")
    variables = {"PYTEST_ISOLATE_MEM": "128M", "PYTEST_ISOLATE_TIMEOUT": "22", "PYTEST_ISOLATE_ENV": "B=2"}
    project.pytest("--isolate-timeout=33", "--isolate-env=C=3", env=variables).expect(
        0, "memory_bytes=134217728, pids=11, cpu_cores=None, timeout_seconds=33.0"
    )


def test_relative_paths_start_from_the_rootdir_in_ini_and_from_here_elsewhere(project):
    project.write("pytest.ini", "[pytest]\nisolate_write = from-ini")
    project.tests("def test_it(): pass", "inner/test_it.py")
    project.pytest("--isolate", "--isolate-write=from-flag", cwd=project / "inner").expect(0)
    assert (project / "from-ini").is_dir()
    assert (project / "inner/from-flag").is_dir()


@pytest.mark.parametrize(
    "arguments",
    [
        ["--isolate", "chosen/"],
        ["--isolate", "strict", "chosen"],
        ["--isolate=STRICT", "chosen"],
        ["-o", "isolate=strict", "chosen"],
        ["chosen", "--isolate"],
        ["--isolate", "chosen/test_it.py::test_it"],
        ["@arguments"],
    ],
    ids=" ".join,
)
def test_ways_to_switch_it_on(strict, arguments):
    strict.tests(
        "def pytest_addoption(parser): parser.addoption('--own', action='store_true')", "chosen/conftest.py"
    )
    strict.tests("def test_it(): pass", "chosen/test_it.py")
    strict.tests("def test_other(): assert False", "test_other.py")
    strict.write("arguments", "--isolate\nchosen\n")
    strict.pytest(*arguments, "--own").expect(0, "isolation: strict", passed=1)


@pytest.mark.parametrize(
    ("arguments", "variables", "ini", "words"),
    [
        (["--isolate-mem=lots"], {}, "", "'lots' for --isolate-mem: expected a size such as 256M"),
        (["--isolate=strcit"], {}, "", "did you mean 'strict'?"),
        (["--isolate", "strcit"], {}, "", "'strcit' after --isolate is neither a mode nor a path"),
        ([], {"PYTEST_ISOLATE_TIMEOUT": "soon"}, "", "'soon' for PYTEST_ISOLATE_TIMEOUT"),
        ([], {"PYTEST_ISOLATE_WRITE": "it's"}, "", "split as a shell would"),
        (
            [],
            {},
            "isolate_scope = file",
            "'file' for isolate_scope in pytest.ini: expected one of test, class",
        ),
        ([], {}, "addopts = --isolate-pids=0", "'0' for --isolate-pids in addopts"),
        (["-o", "isolate_cpu=half"], {}, "", "'half' for isolate_cpu in -o"),
    ],
)
def test_a_bad_value_exits_4_and_says_where_it_came_from(project, arguments, variables, ini, words):
    project.write("pytest.ini", f"[pytest]\n{ini}")
    assert "Traceback" not in project.pytest(*arguments, env=variables).expect(4, words).output


def test_the_end_of_addopts_does_not_swallow_a_path(project):
    project.write("pytest.ini", "[pytest]\naddopts = --isolate")
    project.tests("def test_it(): pass", "process/test_it.py")
    project.tests("def test_other(): assert False", "test_other.py")
    project.pytest("process").expect(0, "isolation: ", passed=1)


def test_a_limit_without_the_flag_says_that_it_did_nothing(project):
    project.tests("def test_it(): pass")
    project.pytest("--isolate-mem=64M").expect(0, "--isolate-mem applies only to marked tests")


@pytest.mark.parametrize(
    ("file", "code"),
    [
        ("inject.py", "def pytest_load_initial_conftests(args): args.insert(0, '--isolate=sandbox')"),
        ("inject.py", "def pytest_cmdline_main(config): config.option.isolate_mem = '64M'"),
        ("conftest.py", "def pytest_configure(config): config.option.isolate = 'auto'"),
        ("conftest.py", "def pytest_collection_modifyitems(config): config.option.isolate = True"),
    ],
)
def test_a_flag_that_comes_too_late_stops_the_run(project, file, code):
    project.write("inject.py", "")
    project.write(file, code)
    project.tests("def test_it(): open('ran', 'w').close()")
    project.pytest("-p", "inject").expect(4, "too late to take effect")
    assert not (project / "ran").exists()
    project.pytest("-p", "inject", env={"PYTEST_ISOLATE": "off"}).expect(0, passed=1)


def test_ini_keys_in_another_case_or_with_dashes(project):
    project.write("pytest.ini", "[pytest]\nIsolate = auto\nisolate-mem = 128M")
    project.conftest(SHOW_LIMITS)
    project.tests("def test_it(): pass")
    project.pytest("-o", "ISOLATE_PIDS=9").expect(0, "isolation: ", "memory_bytes=134217728, pids=9")
