"""`patch`: finding a rotation in a model's code, proving what it computes, and replacing it."""
