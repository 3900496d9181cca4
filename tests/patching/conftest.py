import pytest

import ropekit
from ropekit.patching import report


@pytest.fixture(autouse=True)
def warn_again():
    ropekit.backends.warn_slow.cache_clear()
    report._warn_once.cache_clear()
