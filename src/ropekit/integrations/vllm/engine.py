"""Once a worker has loaded its model: fuse each layer that can be, and say so."""

from __future__ import annotations

import functools
import hashlib
import logging
from collections.abc import Callable
from typing import Any

from torch import nn

from ...call.private import MISSING
from ...patching.probing import Unrecognised
from ...plans import choice
from . import private, rope_layers
from .proof import Proof, prove

logger = logging.getLogger(private.LOGGER)


def watch_workers(projects: bool) -> bool:
    """Returns whether this vLLM lets the plugin do so."""
    try:
        private.wrap_model_loading(functools.partial(_load_and_fuse, projects))
    except (ImportError, AttributeError) as error:
        logger.warning("ropekit fuses no attention layer: it cannot find vLLM's workers (%s)", error)
        return False
    return True


def _load_and_fuse(projects: bool, worker: Any, load_model: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with rope_layers.withheld():
        load_model(*args, **kwargs)
    try:
        proofs, reasons = _survey(worker)
    except Exception as error:  # Nothing has been changed yet.
        logger.warning("ropekit fused no attention layer: %s", _reason(error))
        return
    from . import forward, operators  # They import what `_survey` has found.

    fusions = [forward.install(module, proof, projects) for module, proof in proofs.values()]
    if fusions:
        private.split_as_the_cache_write(worker.vllm_config, operators.PROLOGUE)
    # A graph in vLLM's compile cache must not serve an engine in which other layers are fused, or in another way.
    outcome = [(name, f.proof.parts, f.q_dtype, f.projects) for name, f in zip(proofs, fusions, strict=True)]
    private.add_setting("ROPEKIT_VLLM_OUTCOME", hashlib.sha256(repr(outcome).encode()).hexdigest())
    logger.info(
        "ropekit fused %d of %d attention layers, %d of them with their qkv projection",
        len(fusions),
        len(fusions) + sum(map(len, reasons.values())),
        sum(fusion.projects for fusion in fusions),
    )
    for reason, names in reasons.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        logger.warning("ropekit left %s%s to vLLM: %s", names[0], others, reason)


def _survey(worker: Any) -> tuple[dict[str, tuple[nn.Module, Proof]], dict[str, list[str]]]:
    """By the names of attention layers, the proofs for the modules that hold them; and the other names by reason."""
    if problem := private.mismatch() or _missing_kernel(worker.device):
        raise Unrecognised(problem)
    model, config = worker.get_model(), worker.vllm_config
    holders = {layer: module for module in model.modules() for layer in module.children()}
    counts = {len(buffer) for name, buffer in model.named_buffers() if name.endswith("inv_freq")}
    table_widths = sorted({*counts, *(2 * count for count in counts)}, reverse=True)
    proofs: dict[str, tuple[nn.Module, Proof]] = {}
    reasons: dict[str, list[str]] = {}
    for name, layer in private.attention_layers(config).items():
        try:
            if layer not in holders:
                raise Unrecognised("it is outside the main model, as a draft model's layers are")
            if problem := private.obstacle(layer, config):
                raise Unrecognised(problem)
            proofs[name] = holders[layer], prove(holders[layer], layer, table_widths)
        except Exception as error:
            logger.debug("ropekit cannot fuse %s", name, exc_info=True)
            reasons.setdefault(_reason(error), []).append(name)
    return proofs, reasons


def _missing_kernel(device: Any) -> str | None:
    """ropekit's plain PyTorch would be slower than vLLM's own code."""
    if MISSING:
        return f"this torch lacks {', '.join(MISSING)}"
    return choice.unavailable(choice.asked_for() or choice.default_for(device), device)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Unrecognised) else f"looking into it raised {error!r}"
