"""The names that pickles and programs of the first release import."""

from ..patching.modules import PatchReport, _revive, patch, unpatch

__all__ = ["PatchReport", "_revive", "patch", "unpatch"]
