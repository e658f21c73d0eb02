import pytest

from tests.deploy.support import Network


@pytest.fixture
def network(tmp_path):
    network = Network(tmp_path)
    yield network
    network.close()
