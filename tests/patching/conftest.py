import pytest

import ropekit
from ropekit.patching import modules, report, segment


@pytest.fixture(autouse=True)
def warn_again():
    ropekit.backends.warn_slow.cache_clear()
    report._warn_once.cache_clear()


@pytest.fixture(autouse=True)
def prove_again():
    """Equal layers share what was chosen for their device, and some tests pretend to have another."""
    modules._proofs.clear()
    for key in [key for key in segment._segments if not isinstance(key, int)]:
        segment._segments.pop(key, None)
