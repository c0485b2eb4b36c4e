from tests.audit.conftest import offline
from tests.consumer.conftest import site_with

__all__ = ["offline", "site_with"]
