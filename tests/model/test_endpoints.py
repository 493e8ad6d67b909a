"""Services as people name them."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_isolate._model import endpoints
from pytest_isolate._model.errors import BadValue


@pytest.mark.parametrize(
    ("meant", "spellings"),
    [
        ("localhost:5432", ["5432", " 5432 ", ":5432", "LocalHost:5432", "0.0.0.0:5432", "'localhost:5432'"]),
        ("127.0.0.1:80", ["127.0.0.1:80", "http://127.0.0.1/?host=other", "[::ffff:127.0.0.1]:80"]),
        ("[::1]:6379", ["[::1]:6379", "[0:0:0:0:0:0:0:1]:6379", "redis://:secret@[::1]/0"]),
        (
            "my_db:5432",
            ["postgresql+psycopg://me:p@ss@my_db/app", "jdbc:postgresql://my_db", "tcp://my_db:5432"],
        ),
        (
            "db:6000",
            ["postgresql:///app?host=db&port=6000", "postgres://me:secret@db:6000/app?sslmode=require"],
        ),
        ("xn--bcher-kva.example:443", ["bücher.example:443", "https://bücher.example/@me"]),
        ("/run/pg", ["/run/pg/", "postgresql:///app?host=/run/pg", "postgresql://me@%2Frun%2Fpg:5432/app"]),
        (
            "/base/a.sock",
            ["a.sock", "./a.sock", "unix:///base/a.sock", "redis+unix://:secret@/base/a.sock?db=1"],
        ),
    ],
)
def test_spellings(meant, spellings):
    assert {str(endpoints.parse(text, "/base")) for text in spellings} == {meant}


@pytest.mark.parametrize(
    "text",
    [
        *("", "db", "0", "65536", "db:http", "::1:6379", "*.example.com:443", "10.0.0.0/8", "1.2.3:80", "/"),
        *(
            "5432,6379",
            "5000-5010",
            "8080:80",
            "udp://db:53",
            "sqlite:///a.db",
            "mongodb://a:1,b:2",
            "a\nb:1",
        ),
        *("me:secret@db:5432", "what://me:secret@db", "redis://me:12/secret@db", "redis://me:secret"),
        *("redis://me:secret@db:port", "host=db password=secret", "what://db?password=secret"),
    ],
)
def test_a_bad_one_shows_the_forms_and_no_password(text):
    with pytest.raises(BadValue, match=r"for --allow: .*db:5432, \[::1\]:6379") as caught:
        endpoints.parse_all([text], "--allow", "/")
    assert "secret" not in str(caught.value)


@given(
    st.lists(st.sampled_from([*"/:@[]?%.~ ü-", "://", "::1", "db", "redis", "80", "host=", "unix"])).map(
        "".join
    )
)
def test_whatever_parses_is_recorded_as_itself(text):
    with contextlib.suppress(BadValue):
        parsed = endpoints.parse(text, "/base")
        try:
            assert endpoints.parse(str(parsed), "/elsewhere") == parsed
        except BadValue as error:
            raise AssertionError from error


def test_what_covers_what():
    def covers(allowed, asked):
        return endpoints.parse(asked, "/").is_within([endpoints.parse(allowed, "/")])

    assert (
        covers("5432", "127.0.0.1:5432")
        and covers("127.0.0.1:5432", "5432")
        and covers("/run/pg", "/run/pg/s")
    )
    assert not (covers("5432", "5433") or covers("5432", "db:5432") or covers("[::1]:1", "127.0.0.1:1"))
    assert not (covers("/run/pg/s", "/run/pg") or covers("/run", "/run/pg/s"))
