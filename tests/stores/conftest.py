import pytest

from registry.stores.factory import open_store


def _state(request):
    if request.param == "redis":
        return request.getfixturevalue("redis_server").url
    if request.param == "sqlite":
        return str(request.getfixturevalue("tmp_path") / "state.db")
    return "memory"


@pytest.fixture
def opened():
    """Opens stores, and closes them after the test."""
    stores = []

    def open_one(state, name=None, config_file=None):
        stores.append(open_store(state and str(state), name, config_file, 90))
        return stores[-1]

    yield open_one
    for store in stores:
        store.close()


@pytest.fixture(params=["memory", "sqlite", "redis"])
def store(request, opened):
    return opened(_state(request))


@pytest.fixture(params=["sqlite", "redis"])
def shared_state(request):
    return _state(request)
