"""`patch`: finding a rotation in a model's code, proving what it computes, and replacing it.

docs/patch.md follows the mechanism from end to end, and says which file does what.
"""
