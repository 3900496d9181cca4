"""How PyTorch sees a call: operators, gradients and shards, and which of them a call needs."""
