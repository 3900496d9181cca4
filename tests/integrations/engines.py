"""Real vLLM engines for tiny random models, and what they run. Import it under `cpu_setup.environment`."""

import collections
import contextlib
import logging
import types
from unittest import mock

import torch
import transformers

SIZES = dict(
    vocab_size=128,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    max_position_embeddings=64,
    initializer_range=0.2,  # With less, positions would hardly change the tokens.
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
ARGUMENTS = dict(
    skip_tokenizer_init=True,
    max_model_len=32,
    max_num_seqs=2,
    max_num_batched_tokens=32,
    block_size=16,
    kv_cache_memory_bytes=2**20,
    gpu_memory_utilization=0.01,
    enable_prefix_caching=False,
    kernel_config={"enable_jit_warmup": False},
)
PROMPTS, STEPS = [list(range(3, 21)), [40, 9, 57]], 3  # The first takes two pages.


def saved_model(folder, model_type, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:  # Norms start alike and biases as zeros, which would hide a mix-up.
            parameter.data += 0.3 * torch.randn_like(parameter) * ("attn" in name or "attention" in name)
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def expected(model):
    """transformers' greedy tokens for each prompt, and their log-probabilities."""
    tokens, logprobs = [], []
    for prompt in PROMPTS:
        ids = list(prompt)
        for _ in range(STEPS):
            logprob, token = model(torch.tensor([ids]), use_cache=False).logits[0, -1].log_softmax(-1).max(0)
            ids.append(int(token))
            logprobs.append(float(logprob))
        tokens.append(ids[len(prompt) :])
    return tokens, logprobs


@contextlib.contextmanager
def engine(folder, compilation=None, **arguments):
    import vllm

    compilation_config = {"custom_ops": ["none"], **(compilation or {})}
    arguments = ARGUMENTS | {"dtype": "float32", "enforce_eager": compilation is None} | arguments
    llm = vllm.LLM(str(folder), compilation_config=compilation_config, **arguments)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def generated(llm):
    """As `expected`."""
    import vllm

    sampling = vllm.SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True, detokenize=False, logprobs=0)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], sampling, use_tqdm=False)
    outputs = [result.outputs[0] for result in results]
    logprobs = [step[token].logprob for each in outputs for token, step in zip(each.token_ids, each.logprobs)]  # noqa: B905
    return [list(each.token_ids) for each in outputs], logprobs


@contextlib.contextmanager
def counted():
    """Counts ropekit's launches, by their calls' operands, and vLLM's own cache writes."""
    from vllm import _custom_ops
    from vllm.v1.attention.backends import triton_attn

    from ropekit.plans.plan import Plan

    counts, bind, write = collections.Counter(), Plan.bind, triton_attn.triton_reshape_and_cache_flash

    def counting(name, function):
        return lambda *args, **kwargs: (counts.update([name]), function(*args, **kwargs))[1]

    with (
        mock.patch.object(Plan, "bind", lambda plan, site: counting("ropekit", bind(plan, site))),
        mock.patch.dict("ropekit.plans.cache._plans", clear=True),
        mock.patch.object(triton_attn, "triton_reshape_and_cache_flash", counting("vllm", write)),
        mock.patch.object(_custom_ops, "concat_and_cache_mla", counting("vllm", _custom_ops.concat_and_cache_mla)),
    ):
        yield counts


def unfuse(llm):
    """Give each module of an eager engine its own forward back."""
    for module in llm.apply_model(lambda model: [*model.modules()])[0]:
        if fusion := vars(module).pop("ropekit_fusion", None):
            module.forward = types.MethodType(fusion.own, module)


@contextlib.contextmanager
def plugin_log():
    """The plugin's lines, as they come."""
    lines, logger = [], logging.getLogger("vllm.plugins.ropekit")

    def note(record):  # A filter, since vLLM drops handlers when it sets up its logging.
        lines.append(record.getMessage())
        return True

    logger.addFilter(note)
    try:
        yield lines
    finally:
        logger.removeFilter(note)
