from tests.consumer.conftest import site_with
from tests.operations.conftest import address

__all__ = ["address", "site_with"]
