import pytest

import samebits


@pytest.fixture
def hardware():
    with samebits.reproducible(across="hardware"):
        yield
