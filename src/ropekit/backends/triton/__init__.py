"""The GPU backend."""

import triton
from torch.torch_version import TorchVersion

if TorchVersion(triton.__version__) < "3.6":
    raise ImportError(f"Triton is {triton.__version__}")

from .launch import Launcher as prepare

# fmt: off
IMPLEMENTS = {
    "head_axis", "rotary_dim", "q_start", "k_start", "pairing", "out_pairing", "axes", "frequencies",
    "position_divisor", "inverse", "transpose", "stepwise", "inplace", "keep_k", "out_dtype", "eps", "weight_offset",
    "subtract_mean", "across_heads", "after_rotation", "shift", "v_eps", "v_weight_offset", "angles_by_head",
    "q", "k", "v", "cos", "sin", "positions", "offsets", "inv_freq", "q_weight", "k_weight", "q_out", "k_out", "v_out",
    "v_weight", "k_cache", "v_cache", "slots", "k_scale", "v_scale", "q_grad", "k_grad", "q_sums", "k_sums",
    "q_bias", "k_bias", "q_bias_sums", "k_bias_sums", "q_out_scale", "k_out_scale", "v_out_scale",
    "hidden", "q_matrix", "k_matrix", "v_matrix", "q_matrix_bias", "k_matrix_bias", "v_matrix_bias",
    "float16", "bfloat16", "float32", "float64", "int32", "int64", "float8_e4m3fn", "float8_e5m2",
    "float8_e4m3fnuz", "float8_e5m2fnuz",
}
# fmt: on

__all__ = ["IMPLEMENTS", "prepare"]
