"""vLLM's CPU worker, taking a GPU's paths wherever the plugin could tell the difference."""

import gc

import torch
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def init_device(self):
        from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
        from vllm.model_executor.layers import linear, utils
        from vllm.v1.attention.backends import triton_attn

        torch.cuda.get_device_capability = lambda device=None: (9, 0)  # vLLM's cache write sizes its tiles by it.
        FixFunctionalizationPass.__call__ = lambda self, graph: None  # It looks up operators that need a build.
        # On a CPU, linear layers would pack their weights away, and q would not be made FP8.
        linear.dispatch_unquantized_gemm = lambda backend: utils.default_unquantized_gemm
        linear.UnquantizedLinearMethod.process_weights_after_loading = lambda self, layer: None
        triton_attn.TritonAttentionImpl.supports_quant_query_input = property(
            lambda self: True, lambda self, value: None
        )
        # These would take most of the time: splitting each decode step in 16, and collecting garbage.
        triton_attn.MIN_LAUNCH_GRID_SIZE_2D = 0
        gc.collect = lambda generation=2: 0
        super().init_device()
