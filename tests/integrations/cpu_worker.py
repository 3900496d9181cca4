"""vLLM's CPU worker, taking a GPU's paths wherever the plugin could tell the difference."""

import torch
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def init_device(self):
        from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
        from vllm.model_executor.layers import linear, utils
        from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

        torch.cuda.get_device_capability = lambda device=None: (9, 0)  # vLLM's cache write sizes its tiles by it.
        FixFunctionalizationPass.__call__ = lambda self, graph: None  # It looks up operators that need a build.
        # On a CPU, linear layers would pack their weights away, and q would not be made FP8.
        linear.dispatch_unquantized_gemm = lambda backend: utils.default_unquantized_gemm
        linear.UnquantizedLinearMethod.process_weights_after_loading = lambda self, layer: None
        TritonAttentionImpl.supports_quant_query_input = property(lambda self: True, lambda self, value: None)
        super().init_device()
