"""The project is searched for .env files anew for each marked test."""


def test_a_marked_test_cannot_read_what_an_unmarked_one_has_just_made(sandboxed):
    sandboxed.tests("""
        import pathlib
        FILES = [pathlib.Path(name) for name in (".env", "new/deep/.env.local")]
        @pytest.mark.isolated
        def test_before(): pass
        def test_unmarked():
            for file in FILES:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text("TOKEN=made-up")
        @pytest.mark.isolated
        def test_after(): assert [file.read_text() for file in FILES] == ["", ""]
        def test_control(): assert [file.read_text() for file in FILES] == ["TOKEN=made-up"] * 2
    """)
    sandboxed.pytest().expect(0, passed=4)
