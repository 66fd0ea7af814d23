from tests.cli.conftest import modelreg
from tests.gateway.conftest import gateway, host
from tests.stores.conftest import opened, store

__all__ = ["gateway", "host", "modelreg", "opened", "store"]
