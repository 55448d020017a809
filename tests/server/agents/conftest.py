import pytest

from tests.support.agent_server import agent_server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with agent_server(tmp_path_factory.mktemp("scripted")) as running:
        yield running
