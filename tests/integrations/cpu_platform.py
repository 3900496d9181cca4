"""A platform on which vLLM's GPU wheel runs on a CPU: its own runner and attention, in Triton's interpreter."""

import os

import torch
from vllm.platforms.cpu import CpuPlatform

_missing_ops = torch.library.Library("_C", "FRAGMENT")
_missing_ops.define("init_cpu_memory_env(int[] nodes) -> ()")
_missing_ops.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
_missing_cache_ops = torch.library.Library("_C_cache_ops", "FRAGMENT")
_missing_cache_ops.define(
    "concat_and_cache_mla(Tensor latent, Tensor k, Tensor(a!) cache, Tensor slots, str format, Tensor scale,"
    " bool skip_scale=False) -> ()"
)


@torch.library.impl(_missing_cache_ops, "concat_and_cache_mla", "CompositeExplicitAutograd")
def write_latent(latent, k, cache, slots, cache_format, scale, skip_scale=False):
    rows = torch.cat([latent, k], -1)[: len(slots)][slots >= 0]
    if cache_format.startswith("fp8"):
        rows = (rows / scale).clamp(-448, 448).to(torch.float8_e4m3fn).view(cache.dtype)
    cache.view(-1, cache.shape[-1])[slots[slots >= 0]] = rows


class Interpreted(CpuPlatform):
    import_kernels = register_triton_kernel_overrides = classmethod(lambda cls: None)

    @classmethod
    def has_device_capability(cls, capability, device_id=0):
        return True  # vLLM's cache write asks before it takes FP8.

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, *args, **kwargs):
        if attn_selector_config.use_mla:
            return "vllm.v1.attention.backends.mla.triton_mla.TritonMLABackend"
        return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"

    @classmethod
    def get_device_communicator_cls(cls):
        return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"

    @classmethod
    def check_and_update_config(cls, config):
        """A CPU engine would be compiled as one graph. This one is split and cached, as on a GPU."""
        compilation = config.compilation_config
        kept = {name: getattr(compilation, name) for name in ("mode", "backend", "ir_enable_torch_wrap")}
        super().check_and_update_config(config)
        vars(compilation).update(kept, compile_sizes=[])
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # A new process would import vLLM again.
        config.parallel_config.worker_cls = "cpu_worker.Worker"

    @classmethod
    def pre_register_and_update(cls, parser=None):
        from vllm.model_executor.models import registry

        registry._run_in_subprocess = lambda inspect: inspect()  # It would import vLLM again for each architecture.
