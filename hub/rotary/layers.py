"""The layer that transformers looks for by name."""

from torch import Tensor, nn

from ropekit.compat import hf_rotary


class apply_rotary_transformers(nn.Module):
    can_torch_compile = True
    has_backward = True

    def forward(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
        return hf_rotary.apply_rotary_transformers(q, k, cos, sin, unsqueeze_dim)
