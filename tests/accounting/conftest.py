from tests.consumer.conftest import site_with
from tests.coverage.conftest import commands_in_process
from tests.operations.conftest import address

__all__ = ["address", "commands_in_process", "site_with"]
