"""Other libraries' RoPE calls on ropekit's kernels, one module for each library."""
