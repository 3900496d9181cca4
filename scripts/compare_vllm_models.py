"""Read a config of each model type that vLLM serves, and compare the Rope with the layers that vLLM builds from it.

    python scripts/compare_vllm_models.py [MODEL_TYPE...]

vLLM builds each model on the meta device, on the tests' CPU platform. Each of its RoPE layers then rotates unit
vectors, which shows the frequencies, the factor, the pairing, the span and the position axes at once.
"""

import collections
import functools
import importlib
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import torch
from vllm_samples import COMMON, LEFT_OUT, REORDERED, SAMPLES, TEXT_KEYS

from ropekit import Rope
from ropekit.config import layer_types

ROWS = 512  # of each table: the rest would only take time
POSITIONS = torch.tensor([[1, 37], [2, 11], [5, 23]])
OTHER_PARTS = re.compile("Vision|Visual|Vit|ViT|Audio|Siglip|Whisper|Conformer")
LAYERS = 6
LIMIT_S = 60


def models():
    """(model type, architecture) for all that vLLM, transformers or SAMPLES name. Some have no architecture."""
    from transformers.models.auto import modeling_auto
    from vllm import ModelRegistry
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    served, found = list(ModelRegistry.get_supported_archs()), {}
    for title, mapping in vars(modeling_auto).items():
        for name, listed in mapping.items() if re.fullmatch(r"MODEL_\w*MAPPING_NAMES", title) else ():
            for architecture in set([listed] if isinstance(listed, str) else listed).intersection(served):
                found[name] = max(
                    found.get(name, ""), architecture, key=lambda own: ("Generation" in own, "LM" in own, own)
                )
    for name in _CONFIG_REGISTRY.keys() - found.keys():
        stem = re.sub("[^a-z0-9]", "", name)
        alike = [own for own in served if re.fullmatch(rf"{stem}(for.*|model)?", own.lower().replace("_", ""))]
        found[name] = min(alike, default=None)
    sampled = {(name, architecture) for architecture, (name, _) in SAMPLES.items()}
    names = LEFT_OUT | {name for name, _ in sampled}
    return sorted(sampled | {pair for pair in found.items() if pair[0] not in names}, key=str)


def config_of(name, architecture):
    """A sample, or the defaults of the type's config class."""
    from probe_transformers import RUNNABLE
    from transformers import CONFIG_MAPPING, PreTrainedConfig
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    classes = [known[name] for known in (CONFIG_MAPPING, _CONFIG_REGISTRY) if name in known]
    if architecture in SAMPLES and name not in _CONFIG_REGISTRY:  # In place of the class that ships with the weights.
        _CONFIG_REGISTRY[name] = type("NewConfig", (PreTrainedConfig,), {"model_type": name})
    if architecture in SAMPLES:
        config = {key: value for key, value in (COMMON | SAMPLES[architecture][1]).items() if value is not None}
    else:
        config = json.loads(classes[0](**RUNNABLE.get(name, {})).to_json_string(use_diff=False))
    (config.get("text_config") or config).update(TEXT_KEYS.get(name, {}))
    return config | {"model_type": name, "architectures": [architecture] if architecture else None}


class Enough(Exception):
    pass


class Forgetful(dict):
    """In place of get_rope's cache, so that each layer builds its own."""

    def __contains__(self, key):
        return False


def record_into(layers):
    """From now on, the language model's RoPE layers have real tables, and are added under their layer's number."""
    from vllm.model_executor.layers import rotary_embedding

    arange = torch.arange

    def recorded(build, layer, *args, **kwargs):
        with torch.device("cpu"), mock.patch("torch.arange", lambda *args, **kwargs: arange(*args, **kwargs)[:ROWS]):
            build(layer, *args, **kwargs)
        callers = [frame.f_locals for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "__init__"]
        owners = [type(caller.get("self")).__name__ for caller in callers]
        if owners and "Rotary" not in owners[0].replace("RotarySelf", "") and not OTHER_PARTS.search(owners[0]):
            found = re.search(r"layers?\.(\d+)", " ".join(str(caller.get("prefix")) for caller in callers))
            layers.setdefault(int(found[1]) if found else 0, layer)  # A second one is its indexer's.
            if len(layers) == LAYERS:
                raise Enough

    rotary_embedding._ROPE_DICT, classes = Forgetful(), [rotary_embedding.base.RotaryEmbeddingBase]
    for cls in classes:
        classes += cls.__subclasses__()
        if "__init__" in vars(cls):
            cls.__init__ = functools.partialmethod(
                lambda layer, build, *a, **k: recorded(build, layer, *a, **k), cls.__init__
            )


def vllm_layers(config, folder):
    """The RoPE layers by layer number, the layers' types, and what ended the build early."""
    from vllm import distributed
    from vllm.config import CacheConfig, ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model

    Path(folder, "config.json").write_text(json.dumps(config))
    layers, kinds = {}, []
    try:
        model = ModelConfig(
            folder,
            skip_tokenizer_init=True,
            max_model_len=64,
            dtype="float32",
            enforce_eager=True,
            language_model_only=True,
        )
        if model.using_transformers_backend():
            return {}, [], "vLLM runs transformers' code"
        kinds, whole = (
            getattr(model.hf_text_config, "layer_types", None) or [],
            VllmConfig(model_config=model, cache_config=CacheConfig(enable_prefix_caching=False)),
        )
        with set_current_vllm_config(whole):
            distributed.init_distributed_environment(1, 0, f"file://{folder}/group", 0, "gloo")
            distributed.initialize_model_parallel()
            record_into(layers)
            with torch.device("meta"):
                initialize_model(whole)
    except Enough:
        pass
    except Exception as error:  # Some layers need a GPU, and some defaults make no whole model.
        return layers, kinds, f"{error!r:.170}".replace("\n", " ")
    return layers, kinds, ""


def difference(rope, layer):
    """The largest relative one between the two rotations of unit vectors."""
    if rope.head_dim != layer.head_size:
        return float("inf")
    size, has_axes = rope.head_dim, bool(getattr(layer, "mrope_section", None))
    units = torch.eye(size).expand(2, size, size).contiguous()
    positions = POSITIONS if has_axes else POSITIONS[0]
    own = POSITIONS[0].expand(3, 2) if rope.axes and not has_axes else positions
    ours = rope.for_length(64)(units.double(), None, own if rope.axes else POSITIONS[0])[0]
    shape = (2, size, size) if "Deepseek" in type(layer).__name__ else (2, size * size)
    theirs = layer.forward_native(positions, units.clone().view(shape), units.clone().view(shape))[0].view(ours.shape)
    return float(((ours - theirs).abs() / (ours.abs() + 1e-2 * (ours.abs() > 1e-3) + 1e-9)).max())


def verdict(name, architecture):
    config = config_of(name, architecture)
    pairing = {"pairing": REORDERED[name]} if name in REORDERED else {}
    try:
        ropes = {kind: Rope.from_config(config, layer_type=kind, **pairing) for kind in layer_types(config) or [None]}
    except ValueError as error:
        return "refused", str(error)
    with tempfile.TemporaryDirectory() as folder:
        layers, kinds, end = vllm_layers(config, folder) if architecture else ({}, [], "no architecture of its own")
    if not layers:
        return "read", end
    for number, layer in layers.items():
        kind = kinds[number] if number < len(kinds) and None not in ropes else None
        rope = ropes.get(kind) or Rope.from_config(config, layer_type=kind, **pairing)
        if not difference(rope, layer) < 2e-3:
            return "DIFFERENT", f"layer {number}: {rope} against {layer!r}".replace("\n", "")
    return "same", f"{len(layers)} layers{f', until {end}' if end else ''}"


def report(name, architecture, results):
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1), os.dup2(nowhere.fileno(), 2)
    try:
        results.put(verdict(name, architecture))
    except Exception as error:
        results.put(("FAILED", repr(error)))


def compare(names):
    from vllm.model_executor.layers.activation import QuickGELU
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

    current_platform.pre_register_and_update()
    QuickGELU.__init__ = torch.nn.Module.__init__  # It needs a build of vLLM.
    TritonAttentionImpl.__init__ = lambda *args, **kwargs: None  # It takes no latent attention, and is never run.
    # Multimodal models import it to prepare pictures, which is not done here.
    for part in ("", ".transforms", ".transforms.v2", ".transforms.functional", ".transforms.v2.functional"):
        sys.modules.setdefault(f"torchvision{part}", mock.MagicMock(__spec__=None))
    importlib.import_module("probe_transformers")
    for name in ("models.qwen3_vl", "models.deepseek_v2", "model_loader.utils", "layers.quantization.online.base"):
        importlib.import_module(f"vllm.model_executor.{name}")  # Each child would.
    context, worst = multiprocessing.get_context("fork"), {}
    order = ["same", "read", "refused", "DIFFERENT", "FAILED"]
    for name, architecture in models():
        if name in names or not names:
            results = context.SimpleQueue()
            child = context.Process(target=report, args=(name, architecture, results))
            child.start()
            child.join(LIMIT_S)
            child.kill()
            outcome, detail = ("FAILED", "it crashed or ran out of time") if results.empty() else results.get()
            print(f"{outcome:10}{name} ({architecture}): {detail}", flush=True)
            worst[name] = max(worst.get(name, "same"), outcome, key=order.index)
    counts = collections.Counter(worst.values())
    print(f"{len(worst)} model types:", ", ".join(f"{counts[outcome]} {outcome}" for outcome in order))
    return counts["DIFFERENT"] + counts["FAILED"] > 0


if __name__ == "__main__":
    if sys.argv[1:2] == ["--on-platform"]:
        sys.exit(compare(sys.argv[2:]))
    sys.path.append(str(Path(__file__).parents[1] / "tests" / "integrations"))
    import cpu_setup

    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, __file__, "--on-platform", *sys.argv[1:]]
        sys.exit(
            subprocess.run(command, env=cpu_setup.environment(Path(scratch)) | {"ROPEKIT_BACKEND": "torch"}).returncode
        )
