"""The recipes' examples pass."""

from helpers.docs import write_files


def test_the_recipes(sandboxed, postgres):
    write_files(sandboxed, "docs/recipes.md")
    sandboxed.write(
        "settings.py",
        """
        INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth"]
        DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
        """,
    )
    url = postgres.url("postgresql+psycopg")
    flags = ["-p", "pytest_django.plugin", "--ds=settings", f"--isolate-allow={url}"]
    sandboxed.isolated(*flags, "--isolate-env=DATABASE_URL", env={"DATABASE_URL": url}).expect(0, "6 passed")
    assert [name for name, scope in sandboxed.report.scopes().items() if scope == "test"] == [
        "test_index",
        "test_mean",
    ]
