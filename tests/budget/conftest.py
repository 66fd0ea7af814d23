import pytest


@pytest.fixture(params=["sqlite", "redis"])
def state(request, tmp_path):
    return request.getfixturevalue("redis_server").url if request.param == "redis" else str(tmp_path / "s.db")
