"""`patch`: putting what `proof` has proved in place of a model's own steps.

docs/patch.md follows the mechanism from end to end, and docs/architecture.md says which file does what.
"""
