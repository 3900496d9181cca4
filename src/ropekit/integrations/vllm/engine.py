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
from .proof import prove

logger = logging.getLogger(private.LOGGER)


def watch_workers(projects: bool) -> bool:
    """Returns whether this vLLM lets the plugin do so."""
    if problem := private.missing(private.NEEDED_AT_START):
        logger.warning("ropekit fused no attention layer: %s", problem)
        return False
    private.add_setting("ROPEKIT_VLLM", "1")
    private.add_setting("ROPEKIT_VLLM_PROJECTION", str(int(projects)))
    private.wrap_model_loading(functools.partial(load_and_fuse, projects))
    return True


def load_and_fuse(projects: bool, worker: Any, load_model: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with rope_layers.withheld():
        load_model(*args, **kwargs)
    try:
        if problem := private.mismatch() or _missing_kernel(worker.device):
            raise Unrecognised(problem)
        from . import operators  # It imports the names that have just been found.

        private.split_as_the_cache_write(worker.vllm_config, operators.PROLOGUE)
        fusions, reasons = _fuse(worker.get_model(), worker.vllm_config, projects)
    except Exception as error:
        logger.warning("ropekit fused no attention layer: %s", _reason(error))
        return
    # A graph in vLLM's compile cache must not serve an engine in which other layers are fused, or in another way.
    outcome = [(name, each.proof.parts, each.q_dtype, each.projects) for name, each in fusions.items()]
    private.add_setting("ROPEKIT_VLLM_OUTCOME", hashlib.sha256(repr(outcome).encode()).hexdigest())
    logger.info(
        "ropekit fused %d of %d attention layers, %d of them with their qkv projection",
        len(fusions),
        len(fusions) + sum(map(len, reasons.values())),
        sum(fusion.projects for fusion in fusions.values()),
    )
    for reason, names in reasons.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        logger.warning("ropekit left %s%s to vLLM: %s", names[0], others, reason)


def _fuse(model: nn.Module, config: Any, projects: bool) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """Each fused attention layer's `Fusion` by its name, and the other layers' names by reason."""
    from .forward import install

    holders = {layer: module for module in model.modules() for layer in module.children()}
    counts = {len(buffer) for name, buffer in model.named_buffers() if name.endswith("inv_freq")}
    table_widths = sorted({*counts, *(2 * count for count in counts)}, reverse=True)
    fusions = {}
    reasons: dict[str, list[str]] = {}
    for name, layer in private.attention_layers(config).items():
        try:
            if layer not in holders:
                raise Unrecognised("it is outside the main model, as a draft model's layers are")
            if problem := private.obstacle(layer, config):
                raise Unrecognised(problem)
            fusions[name] = install(holders[layer], prove(holders[layer], layer, table_widths), projects)
        except Exception as error:  # The layer has not been changed.
            logger.debug("ropekit cannot fuse %s", name, exc_info=True)
            reasons.setdefault(_reason(error), []).append(name)
    return fusions, reasons


def _missing_kernel(device: Any) -> str | None:
    """ropekit's plain PyTorch would be slower than vLLM's own code."""
    if MISSING:
        return f"this torch lacks {', '.join(MISSING)}"
    return choice.unavailable(choice.asked_for() or choice.default_for(device), device)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Unrecognised) else f"looking into it raised {error!r}"
