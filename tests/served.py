"""A server on loopback, and ways to hold it up."""

import contextlib
import socket
import threading
import time

import httpx

from sampan.serving.connections import Server


@contextlib.contextmanager
def running(app):
    """A client of `app`. Its replies are never a server's error."""

    def check(reply):
        assert reply.status_code != 500

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = Server(app, listener)
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        hooks = {"response": [check]}
        try:
            with httpx.Client(
                base_url=url, timeout=60, event_hooks=hooks, trust_env=False, verify=False
            ) as client:
                client.server = server
                yield client
        finally:
            server.should_exit = True
            thread.join(60)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Gate:
    """Records the batches that `run` is given, and holds them up while it is shut."""

    def __init__(self, run):
        self.batches, self._run, self._open = [], run, threading.Event()
        self._open.set()

    def __get__(self, service, owner):
        def run(inputs, **options):
            self.batches.append(inputs)
            assert self._open.wait(60)
            return self._run(service, inputs, **options)

        return run

    @contextlib.contextmanager
    def shut(self, client, body):
        """The model is busy with `body`, so other requests wait."""
        self._open.clear()
        self.batches.clear()
        thread = threading.Thread(target=client.post, args=["/predict"], kwargs={"json": body})
        thread.start()
        wait_until(lambda: self.batches)
        self.batches.clear()
        try:
            yield
        finally:
            self._open.set()
            thread.join()


def wait_for_queue(client, length):
    wait_until(lambda: client.get("/health").json()["waiting"] == length)
