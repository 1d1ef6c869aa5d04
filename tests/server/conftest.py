import pytest

from tests.launching import listening
from tests.server.support import client_of


@pytest.fixture(scope="session")
def server(assistant):
    with listening("serve", "--checkpoint", assistant, "--context", 512) as job:
        yield job.address()
        assert "Traceback" not in job.said()


@pytest.fixture
def client(server):
    with client_of(server) as client:
        yield client
