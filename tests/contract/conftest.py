import pytest


@pytest.fixture(params=["file", "postgres", "partitioned", "oracle"])
def any_site(request):
    """The contract holds with partitions too."""
    return request.getfixturevalue("site" if request.param == "file" else f"{request.param}_site")
