"""The recipes' examples pass."""

from helpers.docs import write_files


def test_the_recipes(sandboxed, postgres):
    write_files(sandboxed, "docs/recipes.md")
    url = postgres.url("postgresql+psycopg")
    flags = [f"--isolate-allow={url}", "--isolate-env=DATABASE_URL"]
    sandboxed.isolated(*flags, env={"DATABASE_URL": url}).expect(0, "3 passed")
    assert [name for name, scope in sandboxed.report.scopes().items() if scope == "test"] == ["test_index"]
