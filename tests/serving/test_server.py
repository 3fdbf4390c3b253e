"""The queue, who may ask, and the process."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
from PIL import Image
from served import wait_for_queue, wait_until
from tiny_models import encoded, in_base64, make

from sampan.cli import main
from sampan.serving import connections, create_app, limits, server
from sampan.tasks.interface import MAX_TEXT_BODY_BYTES

pytestmark = pytest.mark.on_numpy

BODY = {"inputs": ["the boat"]}


@contextlib.contextmanager
def sending(client, headers, body=b""):
    """A connection that has sent this much of a request."""
    with socket.create_connection((client.base_url.host, client.base_url.port), 60) as connection:
        connection.sendall(
            b"POST /predict HTTP/1.1\r\nHost: localhost\r\n%s\r\n\r\n%s" % (headers, body)
        )
        yield connection


def status_on(connection):
    return int(connection.recv(4096).split()[1])


def test_a_bad_input_fails_only_its_own_request(serve, gate):
    client = serve("classify-images")
    files = [encoded(Image.effect_mandelbrot((20 + n, 20), (-2, -1, 1, 1), 50)) for n in range(6)]
    files[4] = files[4][:60]  # only decoding finds this out
    bodies = [{"inputs": [in_base64(x)], "top_k": 1 + (n == 1)} for n, x in enumerate(files)]
    with ThreadPoolExecutor(6) as pool, gate.shut(client, bodies[0]):
        replies = pool.map(lambda body: client.post("/predict", json=body), bodies)
        wait_for_queue(client, 6)
    replies = list(replies)
    assert [x.status_code for x in replies] == [200, 200, 200, 200, 422, 200]
    assert len(replies[1].json()["outputs"][0]["probabilities"]) == 2
    assert max(map(len, gate.batches)) == 5  # those with the same top_k


def test_a_full_queue_refuses_and_those_who_leave_are_dropped(serve, gate, monkeypatch):
    client, body = serve("classify-text"), json.dumps(BODY).encode()
    monkeypatch.setattr(limits, "MAX_WAITING", 1)
    with gate.shut(client, BODY):
        with sending(client, b"Content-Length: %d" % len(body), body):
            wait_for_queue(client, 1)
            refused = client.post("/predict", json=BODY)
        wait_for_queue(client, 0)
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert client.post("/predict", json={"inputs": ["later"]}).status_code == 200
    assert gate.batches == [["later"]]


def test_a_large_body_is_refused_before_its_end(serve):
    client, size = serve("classify-text"), MAX_TEXT_BODY_BYTES + 1
    with sending(client, b"Content-Length: %d" % size) as connection:
        assert status_on(connection) == 413
    with sending(
        client, b"Transfer-Encoding: chunked", b"%x\r\n%s" % (size, b" " * size)
    ) as connection:
        assert status_on(connection) == 413


def test_bodies_hold_only_so_much_for_so_long(serve, gate, monkeypatch):
    client = serve("classify-text")
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", len(json.dumps(BODY)))
    with gate.shut(client, BODY):
        assert client.post("/predict", json=BODY).status_code == 503
    assert client.post("/predict", json=BODY).status_code == 200
    monkeypatch.setattr(limits, "MAX_BODY_SECONDS", 0.01)
    with sending(client, b"Content-Length: 200") as connection:
        assert status_on(connection) == 408


def test_a_token_is_needed_for_all_but_health_and_the_page(serve):
    client = serve("classify-text", token="sesame")
    for given in [b"", b"Bearer", b"Bearer sesam", b"Basic sesame", b"sesame", b"Bearer \xff"]:
        reply = client.post("/predict", json=BODY, headers={"Authorization": given})
        assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
    right = {"Authorization": "bearer sesame"}
    assert client.post("/predict", json=BODY, headers=right).status_code == 200
    paths = ["/health", "/", "/page.js", "/model", "/openapi.json", "/other"]
    assert [client.get(x).status_code for x in paths] == [200] * 3 + [401] * 3
    assert client.get("/openapi.json", headers=right).json()["security"]
    with pytest.raises(ValueError, match="the token must be"):
        create_app(make("rbm"), token="")


def test_other_sites_are_refused(serve):
    client = serve("classify-text")
    for host in ["localhost:9999", "LOCALHOST", "127.0.0.1", "[::1]:80"]:
        assert client.get("/health", headers={"Host": host}).status_code == 200
        assert client.head("/health", headers={"Host": host}).status_code == 200
    for host in ["other.test", "localhost.other.test", "127.0.0.1.test", "localhost:1@x", "[", ""]:
        assert client.get("/health", headers={"Host": host}).status_code == 403
    reply = client.post("/predict", json=BODY, headers={"Sec-Fetch-Site": "cross-site"})
    assert reply.status_code == 403
    assert "default-src 'none'" in reply.headers["content-security-policy"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    make("recommend").save(path := tmp_path_factory.mktemp("run") / "model.safetensors")
    return str(path)


def test_a_port_in_use_is_told_in_one_line(path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", path, "--port", str(port)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"cannot listen on 127.0.0.1, port {port}: Address already in use" in line


@pytest.mark.filterwarnings("always")
@pytest.mark.parametrize("flags", [[], ["--token", "sesame"]])
def test_a_public_address_without_a_token_is_warned_of(path, flags, monkeypatch, capsys):
    monkeypatch.setattr(server, "is_loopback", lambda address: False)
    monkeypatch.setattr(server.Server, "run", lambda self: None)
    assert main(["serve", path, "--port", "0", *flags]) == 0
    assert ("warning: anyone who can reach" in capsys.readouterr().err) == (not flags)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_a_request_finish(path, stop):
    command = [sys.executable, "-m", "sampan", "serve", path, "--port", "0", "--device", "cpu"]
    environment = {**os.environ, "SAMPAN_TOKEN": "sesame"}
    body = b'{"inputs": [{"user": 1, "item": "boat"}]}'
    headers = b"Authorization: Bearer sesame\r\nExpect: 100-continue\r\nContent-Length: %d"
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = process.stderr.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            with httpx.Client(base_url=url, trust_env=False, verify=False) as client:
                assert client.post("/predict", content=body).status_code == 401
                with sending(client, headers % len(body)) as connection:
                    assert status_on(connection) == 100
                    process.send_signal(stop)
                    wait_until(lambda: is_closed(client))
                    connection.sendall(body)
                    assert status_on(connection) == 200
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def is_closed(client):
    try:
        client.get("/health")
    except httpx.TransportError:
        return True
    return False


def test_a_request_that_outlasts_the_grace_is_told_so(tmp_path, monkeypatch, capfd):
    """The client stalls in its body, and then presses Ctrl-C."""
    make("network").save(tmp_path / "model.safetensors")
    monkeypatch.setattr(connections, "_GRACE_SECONDS", 0.01)
    listener = server._listening("127.0.0.1", 0)
    monkeypatch.setattr(server, "_listening", lambda host, port: listener)
    client = SimpleNamespace(base_url=httpx.URL(host="127.0.0.1", port=listener.getsockname()[1]))

    def stall():
        with sending(client, b"Content-Length: 9\r\nExpect: 100-continue") as connection:
            try:
                assert status_on(connection) == 100
            finally:
                signal.raise_signal(signal.SIGINT)
            return status_on(connection)

    with ThreadPoolExecutor(1) as pool:
        status = pool.submit(stall)
        assert main(["serve", str(tmp_path)]) == 0
    assert status.result() == 503
    assert "Traceback" not in capfd.readouterr().err
