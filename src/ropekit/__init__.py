"""Fused rotary position embedding kernels for PyTorch."""
