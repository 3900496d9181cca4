"""Once a worker has loaded its model: fuse each layer that can be, and say so."""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ...call.private import MISSING
from ...plans import choice
from ...proof import Refused
from ...proof.guards import Guards
from . import private
from .linears import as_linear
from .private import logger

if TYPE_CHECKING:
    from .forward import Fusion


def watch_workers(projects: bool) -> None:
    try:
        private.require(private.NEEDED_AT_START)
    except Refused as reason:
        logger.warning("ropekit fused no attention layer: %s", reason)
        return
    private.add_setting("ROPEKIT_VLLM", "1")
    private.add_setting("ROPEKIT_VLLM_PROJECTION", str(int(projects)))
    for name in os.environ.keys() & {"ROPEKIT_PDL", "ROPEKIT_BACKEND", "ROPEKIT_CHECK"}:
        private.add_setting(name, os.environ[name])
    private.wrap_model_loading(functools.partial(load_and_fuse, projects))


def load_and_fuse(projects: bool, worker: Any, load_model: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    config, device = worker.vllm_config, worker.device
    with contextlib.suppress(ImportError, AttributeError):  # The log then says that a forward's source is missing.
        private.keep_rewritten_source(config)
    load_model(*args, **kwargs)
    try:
        private.require(private.NAMES)
        if MISSING:
            raise Refused(f"this torch lacks {', '.join(MISSING)}")
        if problem := choice.unavailable(choice.asked_for() or choice.default_for(device), device):
            raise Refused(problem)  # ropekit's plain PyTorch would be slower than vLLM's own code.
        fusions, reasons = _fuse(worker, projects)
    except Exception as error:
        logger.warning("ropekit fused no attention layer: %s", _reason(error))
        return
    if fusions:
        private.give_stack_room(worker.get_model())
    # A graph in vLLM's compile cache must not serve an engine in which other layers are fused, or in another way.
    outcome = [(name, fusion.variants) for name, fusion in fusions.items()]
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


@torch.no_grad()
def _fuse(worker: Any, projects: bool) -> tuple[dict[str, Fusion], dict[str, list[str]]]:
    """Each fused attention layer's `Fusion` by its name, and the other layers' names by reason."""
    from . import check, forward  # They import the names that have just been found.

    config, modules = worker.vllm_config, worker.get_model().modules()
    holders = {layer: (module, name) for module in modules for name, layer in module.named_children()}
    outcomes: dict[Any, list[tuple[Callable[..., Any], Fusion | Exception]]] = collections.defaultdict(list)

    def checked(module: Any, layer: Any, layout: private.Layout, guards: Guards, projects: bool) -> Fusion:
        fusion = forward.fusion_for(module, layer, layout, guards, worker, projects)
        try:
            check.check(module, layer, fusion, config, worker.device)
        except Exception as error:
            if not fusion.projects:
                raise
            fusion = checked(module, layer, layout, guards, False)
            logger.warning("ropekit leaves the projection of %s to vLLM: %s", layer.layer_name, _reason(error))
        return fusion

    def fuse(layer: Any) -> Fusion:
        """Equal layers are proved and checked once."""
        layout = private.layout_of(layer, config)
        if layer not in holders:
            raise Refused("it is outside the main model, as a draft model's layers are")
        if private.FLASHINFER in layout.backends and os.environ.get("ROPEKIT_PDL") != "1":
            os.environ["ROPEKIT_PDL"] = "0"  # Some of its kernels read the cache before they wait for ours.
        module, attribute = holders[layer]
        linears = tuple(map(as_linear, module.modules()))
        alike = outcomes[forward.own_forward(module), attribute, layout, linears]
        if (found := next((each for holds, each in alike if holds(module)), None)) is None:
            guards = Guards()
            try:
                found = checked(module, layer, layout, guards, projects)
            except Exception as error:
                found = error
            alike.append((forward.holding(module, guards, guards.all_checks), found))
        if isinstance(found, Exception):
            raise found
        forward.install(module, layer, found)
        return found

    fusions, reasons = {}, collections.defaultdict(list)
    for name, layer in private.attention_layers(config).items():
        try:
            fusions[name] = fuse(layer)
        except Exception as error:
            logger.debug("ropekit cannot fuse %s", name, exc_info=True)
            reasons[_reason(error)].append(name)
    return fusions, reasons


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Refused) else f"looking into it raised {error!r}"
