"""A known plugin costs a fork only to the tests that share something through it."""


def test_with_every_installed_plugin_only_its_users_share_a_process(sandboxed):
    sandboxed.load_installed_plugins()
    sandboxed.tests("""
    import asyncio, pytest_asyncio
    from hypothesis import given, strategies

    seen = {}
    def same(key, value): assert seen.setdefault(key, value) == value

    def test_plain(): pass
    def test_fixtures(mocker, tmp_path, worker_id, unused_tcp_port, free_tcp_port): pass
    @given(strategies.booleans())
    def test_given(value): pass

    @pytest.fixture(scope="session")
    def event_loop(): raise AssertionError("pytest-asyncio no longer uses it")
    @pytest.mark.asyncio
    async def test_own_loop(): pass

    @pytest.mark.asyncio(loop_scope="module")
    async def test_module_loop(): same("module", asyncio.get_running_loop())

    @pytest_asyncio.fixture(loop_scope="session")
    async def loop(): return asyncio.get_running_loop()
    def test_fixtures_loop(loop): same("session", loop)

    def test_run_id(testrun_uid): pass
    def test_benchmark(benchmark): benchmark(int)
    @pytest.mark.dependency()
    def test_dependency(): pass
    """)
    sandboxed.isolated("--benchmark-disable").expect(0, passed=9)
    assert sandboxed.report.scopes() == {
        **dict.fromkeys(["test_plain", "test_fixtures", "test_given", "test_own_loop"], "test"),
        "test_module_loop": "module",
        **dict.fromkeys(
            ["test_fixtures_loop", "test_run_id", "test_benchmark", "test_dependency"], "session"
        ),
    }
