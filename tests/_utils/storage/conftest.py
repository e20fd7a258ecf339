import pytest

from tests._utils.storage.servers import S3Server, serve_directory


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("BPFORMAT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("BPFORMAT_CACHE_BYTES", raising=False)
    monkeypatch.setattr("bpformat._utils.storage.store._FIRST_DELAY_SECONDS", 0.001)
    return tmp_path / "cache" / "ranges"


@pytest.fixture(scope="session")
def s3_server():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "environment-key")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "environment-secret")
        server = S3Server()
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)  # For a client whose options a bug has lost.
        yield server
        server.stop()


@pytest.fixture
def s3(s3_server):
    s3_server.exchanges.clear()
    yield s3_server
    s3_server.intercept = None
    assert not any("environment-key" in exchange.authorization for exchange in s3_server.exchanges)


@pytest.fixture
def bucket(s3):
    return s3.create_bucket()


@pytest.fixture
def http(tmp_path):
    server = serve_directory(tmp_path)
    yield server
    server.stop()
