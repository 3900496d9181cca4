"""Proving from someone's code that it normalises and rotates. It knows no library, and changes no model.

docs/patch.md follows the mechanism from end to end, and docs/architecture.md says which file does what.
"""


class Refused(Exception):
    """Something must run as it was written. The message is the reason that the report gives."""
