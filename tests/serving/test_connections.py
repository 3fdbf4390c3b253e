"""Clients that stall, that come in crowds, or that do not speak HTTP."""

import contextlib
import errno
import io
import itertools
import os
import re
import select
import socket
import subprocess
import sys
import time

import h11
import httpx
import pytest
from PIL import Image
from served import running, wait_for_queue, wait_until
from starlette.responses import Response
from tiny_models import encoded, make

from sampan.serving import connections, limits, server

pytestmark = pytest.mark.on_numpy

GET = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
POST = b"POST /predict HTTP/1.1\r\nHost: localhost\r\n"
CHUNKED = b" HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
BODY = b'{"inputs": ["the boat"]}'
LARGE = 16 << 20  # more than the system's buffers hold


@pytest.fixture
def connect():
    """A connection to a client's server, which has sent these bytes."""
    with contextlib.ExitStack() as stack:

        def connect(client, sent=b""):
            address = client.base_url.host, client.base_url.port
            connection = stack.enter_context(socket.create_connection(address, 30))
            connection.sendall(sent)
            return connection

        yield connect


@pytest.fixture
def large():
    """A client of a server whose every answer is large."""
    with running(Response(bytes(LARGE))) as client:
        yield client


def until_closed(connection):
    received = bytearray()
    with contextlib.suppress(ConnectionError):
        while chunk := connection.recv(1 << 20):
            received += chunk
    return received


def held_by(client):
    return list(client.server.server_state.connections)


@pytest.mark.parametrize(
    "sent",
    [b"", POST, POST + b"Content-Length: 9\r\n\r\n{", GET, GET + POST],
    ids=["nothing", "half a header", "half a body", "a request", "a request and a half"],
)
def test_a_client_that_falls_silent_is_closed(serve, connect, monkeypatch, sent):
    client = serve("classify-text")
    monkeypatch.setattr(limits, "MAX_IDLE_SECONDS", 0.2)
    assert not until_closed(connect(client, sent)).partition(b'"waiting":0}')[2]


@pytest.mark.parametrize(
    "start",
    [
        POST + b"X: ",
        GET + POST + b"X: ",
        POST + b"Content-Length: 99999\r\n\r\n",
        POST + b"Content-Length: 999999999\r\n\r\n",
    ],
    ids=["a header", "a second header", "a body", "a body that was refused"],
)
def test_trickling_gains_no_time(serve, connect, monkeypatch, start):
    client = serve("classify-text")
    monkeypatch.setattr(limits, "MAX_IDLE_SECONDS", 0.2)
    connection = connect(client, start)

    def trickle():
        for _ in range(1000):
            connection.sendall(b"a")
            time.sleep(0.02)

    with pytest.raises(ConnectionError):
        trickle()


def test_waiting_for_the_model_costs_neither_the_turn_nor_the_place(
    serve, gate, connect, monkeypatch
):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 3)
    monkeypatch.setattr(connections, "_TURN_SECONDS", 0.2)
    client = serve("classify-text", several=True)  # a server of its own, with that bound
    with gate.shut(client, {"inputs": ["first"]}):
        waiting = connect(client, POST + b"Content-Length: %d\r\n\r\n%s" % (len(BODY), BODY))
        wait_for_queue(client, 1)
        monkeypatch.setattr(limits, "MAX_IDLE_SECONDS", 0.2)
        for each in held_by(client):
            each.loop.call_soon_threadsafe(each._begin_turn)
        for silent in [connect(client) for _ in range(3)]:
            assert not until_closed(silent)
    assert until_closed(waiting).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize("sent", [GET, GET * 3, GET[:-2] + b"Connection: close\r\n\r\n"])
def test_a_client_that_never_reads_is_closed(large, connect, monkeypatch, sent):
    monkeypatch.setattr(limits, "MAX_IDLE_SECONDS", 0.2)
    connection = connect(large, sent)
    select.select([connection], [], [], 30)
    wait_until(lambda: not held_by(large))
    assert len(until_closed(connection)) < LARGE


def test_a_client_that_reads_slowly_gets_its_whole_answer(large, connect):
    connection, received = connect(large, GET[:-2] + b"Connection: close\r\n\r\n"), 0
    wait_until(lambda: any(x.unsent > LARGE // 4 for x in held_by(large)))
    (held,) = held_by(large)
    before = held.unsent
    while held.unsent == before:
        received += len(connection.recv(1 << 16))
    held.loop.call_soon_threadsafe(held._end_turn, before)
    assert received + len(until_closed(connection)) > LARGE


def test_unread_answers_hold_only_so_much(large, connect, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNREAD_BYTES", LARGE)
    opened = []
    for _ in range(3):
        opened.append(connect(large, GET[:-2] + b"Connection: close\r\n\r\n"))
        select.select(opened[-1:], [], [], 30)
    wait_until(lambda: len(held_by(large)) == 2)
    assert [len(until_closed(x)) > LARGE for x in opened] == [False, True, True]


def test_the_longest_silent_make_room_for_others(connect, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 4)
    monkeypatch.setattr(connections, "_TURN_SECONDS", 0.1)
    with running(Response(b"ok")) as client:
        silent = [connect(client) for _ in range(10)]
        assert client.get("/").text == "ok"
        assert len(held_by(client)) == 4
        assert select.select(silent, [], [], 0)[0] == silent[:7]


def test_accepting_without_descriptors_is_told_once(connect, monkeypatch):
    accept, failures = socket.socket.accept, [errno.ECONNABORTED, *[errno.EMFILE] * 5]

    def failing(listener):
        if failures:
            raise OSError(code := failures.pop(), os.strerror(code))
        return accept(listener)

    monkeypatch.setattr(socket.socket, "accept", failing)
    with pytest.warns(match="Too many open files") as told, running(Response(b"ok")) as client:
        assert client.get("/").text == "ok"
    assert len(told) == 1


def test_the_linear_patterns_read_lines_as_h11_does():
    connections._parse_in_linear_time()
    lines = [bytes(x) for n in range(6) for x in itertools.product(b"a \t\0:", repeat=n)]
    for name, start, end in [("header_field", b"x:", b""), ("chunk_header", b"1;", b"\r\n")]:
        theirs = re.compile(getattr(h11._abnf, name).encode())
        ours = getattr(h11._readers, f"{name}_re")
        assert b"*+" in ours.pattern
        for line in lines:
            found, wanted = (x.fullmatch(start + line + end) for x in (ours, theirs))
            assert (found and found.groupdict()) == (wanted and wanted.groupdict())


def test_the_log_takes_only_so_many_lines_a_minute(monkeypatch):
    now = [0]
    monkeypatch.setattr(limits, "MAX_LOG_LINES", 2)
    monkeypatch.setattr(server, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    log = server._Throttled(written := io.StringIO())
    for now[0] in (0, 1, 2, 59, 61):
        print(now[0], file=log)
    assert [x.split()[0] for x in written.getvalue().splitlines()] == ["0", "1", "sampan:", "61"]


def malformed_requests():
    yield b"\x16\x03\x01 hello"
    yield POST + b"X:" + b" " * 60_000 + b"\0\r\n\r\n"
    yield POST + b"X: " + b"a" * 70_000
    yield POST + b"Content-Length: " + b"9" * 5000 + b"\r\n\r\n"
    for start in (b"POST /predict", b"GET /health", b"HEAD /health", b"POST /absent"):
        yield start + CHUNKED + b"not a size\r\n"
    yield b"POST /predict" + CHUNKED + b"1;" + b" " * 60_000 + b"\nx\r\n"
    for start in (b"CONNECT localhost:1", b"OPTIONS *", b"GET //[/", b"GET /health/", b"GET /%ff"):
        yield start + b" HTTP/1.1\r\nHost: [::1]:99999999\r\nConnection: close\r\n\r\n"
    yield GET[:-2] + b"Connection: upgrade, close\r\nUpgrade: websocket\r\n\r\n"


@pytest.mark.skipif(os.name != "posix", reason="it needs ulimit")
def test_a_server_with_few_descriptors_serves_on_and_logs_nothing(tmp_path, connect):
    make("classify-images").save(tmp_path / "model.safetensors")
    limited = ["sh", "-c", 'ulimit -n 64 && exec "$@"', "sh", sys.executable, "-m", "sampan"]
    command = [*limited, "serve", tmp_path, "--port", "0", "--device", "cpu"]
    tiff = encoded(Image.effect_noise((64, 64), 50), "TIFF", compression="tiff_adobe_deflate")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stderr.readline().split()[-1]
            with httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False) as client:
                for sent in malformed_requests():
                    assert not until_closed(connect(client, sent)).startswith(b"HTTP/1.1 5")
                answered = connect(client, b"GET /health" + CHUNKED)
                assert answered.recv(12) == b"HTTP/1.1 200"
                answered.sendall(b"not a size\r\n")
                assert b"400 Bad" not in until_closed(answered)

                form = {"content-type": "multipart/form-data; boundary=a"}
                assert client.post("/api", content=b"--b\r\n", headers=form).status_code == 400
                for damaged in (tiff[:8] + bytes(32) + tiff[40:], tiff[:-20]):
                    assert client.post("/api", files={"image": damaged}).status_code == 422

                for _ in range(70):
                    connect(client)
                assert connect(client, GET).recv(12) == b"HTTP/1.1 200"
            process.terminate()
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()
