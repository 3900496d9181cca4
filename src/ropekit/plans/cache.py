"""Finding a call's plan and launching it. Once a plan exists, `replay` is all that a call runs."""

from __future__ import annotations

import itertools
import os
import random
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from ..backends import reference
from ..call import private
from ..call.call import Call, Describe, Outputs, flattened
from ..call.layout import Launch
from ..call.private import getenv, increment_version
from ..call.validate import check_indices, validate
from . import choice, overlap
from .generated import Site
from .plan import Plan

MAX_PLANS, MAX_PLANS_A_KEY, MAX_LAUNCHES = 1024, 256, 4096
NOTHING_NEW = (None, None)

_plans: dict[tuple[Any, ...], tuple[Plan, ...]] = {}
# Allocators hand out the same addresses step after step, so each plan keeps its checked and packed launches.
_bindings = itertools.count(1)
_lock = threading.Lock()
_random = random.Random(0)

_chosen_backend = choice.chosen.get
_BACKEND, _CHECK = map(private.env_key, ("ROPEKIT_BACKEND", "ROPEKIT_CHECK"))

Differentiate = Callable[[Call], Outputs]


def run(
    describe: Describe, settings: Any, tensors: tuple[Any, ...], differentiate: Differentiate | None = None
) -> Outputs:
    """Carry out `describe(*settings, *tensors)` on plain tensors. Returns the results of q and k where they are new.

    `describe` must be a module-level function and `settings` hashable: together they key the plans. A call that needs a
    gradient goes to `differentiate`, if there is one.
    """
    if not private.MISSING and (new := replay(describe, settings, tensors, differentiate)):
        return new
    call = describe(*settings, *tensors)
    validate(call)
    if private.MISSING or call.device().type not in ("cpu", "cuda"):
        return run_unplanned(call)
    if _could_change(settings):
        return run(*flattened(call), differentiate)
    plan = Plan(describe, settings, tensors, call)
    _keep((describe, settings, len(tensors), _chosen_backend() or getenv(_BACKEND)), plan)
    new = replay(describe, settings, tensors, differentiate, (plan,))
    assert new is not None, "a plan does not match the call that it was made for"
    return new


def replay(
    describe: Describe,
    settings: Any,
    tensors: tuple[Any, ...],
    differentiate: Differentiate | None,
    plans: Sequence[Plan] = (),
) -> Outputs | None:
    """As `run`, but does nothing and returns None if the call has no plan."""
    key = (describe, settings, len(tensors), _chosen_backend() or getenv(_BACKEND))
    try:
        plans = plans or _plans[key]
    except (KeyError, TypeError):  # The latter: a setting is not hashable.
        return None
    for plan in plans:
        if site := plan.match(settings, *tensors):
            break
    else:
        return None
    if plan is not plans[0] and plan not in plans[:3]:  # A few layouts that alternate would only trade places.
        _move_to_front(key, plan)

    if plan.tracks_grad and differentiate is not None and torch.is_grad_enabled():
        return differentiate(describe(*settings, *tensors))
    new: Outputs = NOTHING_NEW
    if plan.allocates:
        q_out = k_out = None
        if plan.new_q is not None:
            q_out = plan.empty_like(tensors[plan.new_q])
            site += (q_out.data_ptr(),)
        if plan.new_k is not None:
            k_out = plan.empty_like(tensors[plan.new_k])
            site += (k_out.data_ptr(),)
        new = q_out, k_out

    launch = plan.launches.get(site) or _bind(plan, site)
    if launch is None or getenv(_CHECK):
        _run_checked(describe(*settings, *tensors), new, launch)
    else:
        try:
            launch()
        except IndexError:
            check_indices(describe(*settings, *tensors))  # names the index
            raise
    if plan.written is not None:
        increment_version(plan.written(tensors))
    return new


def run_unplanned(call: Call) -> Outputs:
    """A valid call in the reference, where there can be no plan: on other devices, or without PyTorch's fast parts."""
    warn_unplanned(call.device())
    complete = call.with_outputs()
    if call.writes():
        overlap.check_storages(complete)
    _run_checked(complete, NOTHING_NEW, None)
    return call.new_outputs(complete)


def warn_unplanned(device: torch.device) -> None:
    if private.MISSING:
        choice.fall_back(f"torch {torch.__version__} or this Python lacks {', '.join(private.MISSING)}")
    else:
        choice.fall_back(f"there is no kernel for {device.type} tensors")


def _could_change(setting: Any) -> bool:
    """Whether it is or holds something that no key can stand for, such as a tensor that is used as a flag."""
    if isinstance(setting, tuple):
        return any(map(_could_change, setting))
    return isinstance(setting, torch.Tensor) or not isinstance(setting, Hashable)


def _keep(key: tuple[Any, ...], plan: Plan) -> None:
    """When the cache is full, a random plan goes. Dropping the oldest would drop each just before its turn."""
    with _lock:
        if len(_plans.get(key, ())) >= MAX_PLANS_A_KEY:
            _drop_one(key)
        elif sum(map(len, _plans.values())) >= MAX_PLANS:
            _drop_one(_random.choice(list(_plans)))
        _plans[key] = (plan, *_plans.get(key, ()))


def _move_to_front(key: tuple[Any, ...], plan: Plan) -> None:
    with _lock:
        if plan in (plans := _plans.get(key, ())):
            place = plans.index(plan)
            _plans[key] = (plan, *plans[:place], *plans[place + 1 :])


def _drop_one(key: tuple[Any, ...]) -> None:
    plans = list(_plans.pop(key))
    del plans[_random.randrange(len(plans))]
    if plans:
        _plans[key] = tuple(plans)


def _bind(plan: Plan, site: Site) -> Launch | None:
    launch = plan.bind(site)
    if launch is not None:
        if next(_bindings) % MAX_LAUNCHES == 0:
            for each in itertools.chain(*_plans.values()):
                each.launches.clear()
        plan.launches[site] = launch
    return launch


def _run_checked(call: Call, new: Outputs, launch: Launch | None) -> None:
    """The slower ending: check the indices where that is free or asked for, then launch or use the reference."""
    kind, asked = call.device().type, os.environ.get("ROPEKIT_CHECK", "0") not in ("", "0")
    if kind == "cpu" or (asked and not (kind == "cuda" and torch.cuda.is_current_stream_capturing())):
        check_indices(call)
    if launch is not None:
        launch()
        return
    outputs = {name: out for name, out in zip(("q_out", "k_out"), new, strict=True) if out is not None}
    # The kernels write to inference tensors in any mode.
    with torch.inference_mode() if call.writes() else torch.no_grad():
        reference.run(call._replace(**outputs).with_outputs())


def _reset_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)
