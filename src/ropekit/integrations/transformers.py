"""The names that stored files import."""

from ..patching.modules import _revive
from ..patching.report import PatchReport

__all__ = ["PatchReport", "_revive"]
