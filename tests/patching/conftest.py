import pytest

import ropekit


@pytest.fixture(autouse=True)
def warn_again():
    ropekit.backends.warn_slow.cache_clear()
