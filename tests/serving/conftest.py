import contextlib
import functools

import pytest
from tiny_models import make


def pytest_collect_file():
    for module in ("fastapi", "httpx", "python_multipart", "uvicorn"):
        pytest.importorskip(module, reason="install the serve and dev extras")


@pytest.fixture(scope="module")
def serve():
    """A client for a small model of a task. The server lasts as long as the module's tests."""
    from served import running

    from sampan.serving import create_app
    from sampan.serving.service import Service

    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(task, token=None, **options):
            with pytest.MonkeyPatch.context() as patch:  # test_answers.py covers the warming up
                patch.setattr(Service, "warm_up", lambda self: None)
                app = create_app(make(task, **options), token=token)
            return stack.enter_context(running(app))

        yield start


@pytest.fixture
def gate(monkeypatch):
    from served import Gate

    from sampan.serving.service import Service

    gate = Gate(Service.run)
    monkeypatch.setattr(Service, "run", gate)
    return gate
