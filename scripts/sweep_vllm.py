"""Serve a tiny model of each type that has RoPE and that vLLM knows, with the plugin, on the tests' CPU platform.

    python scripts/sweep_vllm.py [MODEL_TYPE...]

For each it prints how many layers were fused, and how far the log-probabilities are from those of vLLM's own forward.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

LIMIT_S = 240


def serve(model_type, folder):
    import engines
    import tiny_models
    import transformers

    report = os.fdopen(os.dup(1), "w", buffering=1)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1), os.dup2(nowhere.fileno(), 2)
    try:
        cls = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[model_type]]
        tiny_models.tiny_model(model_type, cls).save_pretrained(folder)
        with engines.plugin_log() as lines, engines.engine(folder) as llm:
            ours = engines.generated(llm)
            engines.unfuse(llm)
            theirs = engines.generated(llm)
        gap = max(abs(a - b) for a, b in zip(ours[1], theirs[1], strict=True))
        print(
            f"{model_type}: served, same tokens {ours[0] == theirs[0]}, gap {gap:.0e};", "; ".join(lines), file=report
        )
    except Exception as error:
        print(f"{model_type}: does not run here: {error!r:.150}", file=report)


def sweep(model_types):
    import tiny_models
    import vllm.v1.worker.cpu_worker  # Each child would import it.
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as architectures
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

    # Experts need a build of vLLM, and have no part in attention.
    UnquantizedFusedMoEMethod.process_weights_after_loading = lambda self, layer: None
    MoERunner.forward = lambda self, hidden_states, *args, **kwargs: hidden_states.clone()
    known = vllm.ModelRegistry.get_supported_archs()
    for model_type in model_types or [
        each for each in tiny_models.text_model_types() if architectures.get(each) in known
    ]:
        with tempfile.TemporaryDirectory() as folder:
            child = multiprocessing.get_context("fork").Process(target=serve, args=(model_type, folder))
            child.start()
            child.join(LIMIT_S)
            if child.exitcode != 0:
                child.kill()
                print(f"{model_type}: does not run here: it crashed or took {LIMIT_S} s", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--on-platform"]:
        sweep(sys.argv[2:])
    else:
        sys.path.append(str(Path(__file__).parents[1] / "tests" / "integrations"))
        import cpu_setup

        with tempfile.TemporaryDirectory() as scratch:
            environment = cpu_setup.environment(Path(scratch)) | {"ROPEKIT_VLLM": "1"}
            subprocess.run([sys.executable, __file__, "--on-platform", *sys.argv[1:]], env=environment, check=True)
