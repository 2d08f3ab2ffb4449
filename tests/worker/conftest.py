import pytest

from titan_elastic.ipc import tls
from titan_elastic.ipc.network import LOOPBACK


@pytest.fixture
def certificate(tmp_path, monkeypatch):
    monkeypatch.setenv("TITAN_ELASTIC_CREDENTIALS", str(tmp_path / "credentials"))
    tls.make_authority()
    with tls.identity(LOOPBACK.address) as own:
        yield own
