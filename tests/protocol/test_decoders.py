"""What comes out of the sandbox is untrusted. Run these longer with --hypothesis-profile=fuzz."""

import contextlib
import json
import os
import socket
import tempfile
import typing
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_isolate._model import levels, options
from pytest_isolate._model.needs import Needs
from pytest_isolate._model.results import Limits
from pytest_isolate._protocol import activity, channel, codec, control_messages, packets
from pytest_isolate._protocol.child_messages import Finalised
from pytest_isolate._pytest_api import serialisation
from pytest_isolate._supervisor.control import server as control_server
from pytest_isolate._supervisor.control.client import Client

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(st.characters())
json_values = st.recursive(
    scalars | st.floats(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=12,
)
hashable = scalars | st.binary() | st.tuples(scalars, scalars)
plain_values = st.recursive(
    hashable | st.sets(hashable, max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner)
        | st.dictionaries(hashable | st.just("\0"), inner, max_size=3)
    ),
    max_leaves=12,
)


def decode_all(pieces):
    decoder, messages = channel.FrameReader(codec.Decoder(Finalised).decode), []
    for piece in pieces:
        decoder.feed(piece)
        while message := decoder.next():
            messages.append(message)
    return messages


@given(st.lists(plain_values, max_size=3), st.integers(1, 40))
def test_plain_values_cross_unchanged_however_the_bytes_are_cut(values, size):
    stream = b"".join(channel.frame(Finalised(serialisation.pack(value))) for value in values)
    pieces = [stream[start : start + size] for start in range(0, len(stream), size)]
    assert [serialisation.unpack(packed) for (packed,) in decode_all(pieces)] == values


@given(json_values, st.integers(0, 60), st.binary(max_size=8), st.integers(0, 4))
def test_a_damaged_frame_is_a_message_or_garbage(value, position, noise, lost):
    frame = channel.frame(Finalised(value))
    with contextlib.suppress(codec.ProtocolError):
        for message in decode_all([frame[:position] + noise + frame[position + lost :]]):
            assert isinstance(message, Finalised)


def test_deep_nesting_is_garbage():
    body = b"[" * 10**6
    with pytest.raises(codec.ProtocolError):
        decode_all([channel.frame([])[:4] + len(body).to_bytes(4, "little") + body])
    assert codec.Decoder(control_messages.Request).decode_or_none(body[:100_000]) is None


@given(data=st.data())
def test_a_damaged_report_is_garbage_or_can_be_shown(pytestconfig, data):
    outcome, longrepr = data.draw(
        st.sampled_from([("passed", None), ("failed", "text"), ("skipped", ("f", 1, "why"))])
    )
    plain = serialisation.pack_report(
        pytestconfig, pytest.TestReport("f::t", ("f", 1, "t"), {}, outcome, longrepr, "call")
    )
    whole = serialisation.unpack_report(pytestconfig, json.loads(json.dumps(plain)))
    assert (whole.nodeid, whole.outcome, whole.longrepr) == ("f::t", outcome, longrepr)
    plain[data.draw(st.sampled_from([*plain, "wasxfail", "toterminal", "node", "extra"]))] = data.draw(
        json_values
    )
    with contextlib.suppress(codec.ProtocolError):
        report = serialisation.unpack_report(pytestconfig, json.loads(json.dumps(plain)))
        assert all(
            isinstance(text, str) for text in (report.longreprtext, report.capstdout, report.head_line)
        )
        assert pytestconfig.hook.pytest_report_teststatus(report=report, config=pytestconfig)


def test_the_reports_of_one_test_hold_its_names_once(pytestconfig):
    sent = pytest.TestReport("a.py::test_b", ("a.py", 1, "test_b"), {"test_b": 1}, "passed", None, "call")
    text = json.dumps(serialisation.pack_report(pytestconfig, sent))
    first, second = (serialisation.unpack_report(pytestconfig, json.loads(text)) for _ in range(2))
    assert (first.nodeid, first.location, first.keywords) == (sent.nodeid, sent.location, sent.keywords)
    assert first.location[2] is second.location[2] is next(iter(second.keywords))
    first.keywords["own"] = 1
    assert "own" not in second.keywords


def damaged(kind):
    """A message of this kind, in which each field may be of its own type or of any other."""
    fields = [json_values | st.sampled_from([1, True, "test", [1], ["name", "words", 1], [None] * 4])] * len(
        kind._fields
    )
    return st.tuples(*fields).map(lambda values: json.dumps([kind.__name__, *values]).encode())


requests = st.sampled_from(typing.get_args(control_messages.Request)).flatmap(damaged)


@given(st.lists(requests | st.binary(max_size=30), max_size=4))
def test_no_message_stops_the_supervisor_from_serving(sent):
    sandbox = SimpleNamespace(
        spec=SimpleNamespace(policy=options.resolve([]), needs=Needs("/project")),
        resources=SimpleNamespace(ceilings=Limits(), tree=None),
        files=SimpleNamespace(layout=None, requested=None, view=None, kept=()),
        mechanisms=levels.nothing("none needed"),
        cgroup=None,
    )
    ours, theirs = packets.PacketSocket.pair(control_messages.Request, control_messages.Answer)
    server, client = control_server.ControlServer(sandbox), Client(ours)
    client.pid = 1
    with contextlib.closing(client), contextlib.closing(theirs):
        for packet in (
            *sent,
            codec.encode(control_messages.Starved(activity.Activity("still", "serving", 5))),
        ):
            theirs.socket.send(packet if theirs.socket.type == socket.SOCK_SEQPACKET else packet + b"\n")
            server.serve(client)
        assert client.starved_in.words == "serving"


@given(st.binary(max_size=30) | requests | damaged(activity.Doing))
def test_scribbles_in_the_activity_file_do_not_hide_the_next_post(scribble):
    with tempfile.TemporaryFile() as file:
        poster, reader = activity.ActivityFile(file.fileno()), activity.ActivityFile(file.fileno())
        os.pwrite(file.fileno(), scribble, 0)
        reader.news()
        for _ in range(2):
            poster.post(activity.Activity("name", "words\n", 5))
            assert [reader.news(), reader.news()] == [activity.Activity("name", "words\n", 5), None]
