import pytest

from tests.distributed.pool import Pool


@pytest.fixture(scope="session")
def pool():
    with Pool(4) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def launched_pool():
    """For functions that have the launcher take over, which can't be undone."""
    with Pool(3) as ranks:
        yield ranks
