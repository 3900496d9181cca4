"""Finding a call's plan and launching it. Once a plan exists, `run` is all that a call runs."""

from __future__ import annotations

import itertools
import os
import random
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ..backends import reference
from ..call import private
from ..call.description import Call, Describe, Outputs, flattened
from ..call.layout import Launch
from ..call.private import FORWARD_AD, LEVEL, count_dispatch_modes, getenv, increment_version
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

Run = Callable[[Describe, tuple[Any, ...], tuple[Any, ...]], Outputs]


def runner(otherwise: Run, differentiate: Callable[[Call], Outputs] | None) -> Callable[..., Outputs]:
    """A function that carries out `describe(*settings, *tensors)`, and returns q's and k's results where they are new.

    It runs the call's plan, without calling `describe`, or else hands its arguments to `otherwise`. `describe` must be
    a module-level function, since it keys the plans together with the settings. With `differentiate`, it also stands
    aside while PyTorch watches, and hands over the calls that need a gradient.
    """

    def run(describe: Describe, settings: Any, tensors: tuple[Any, ...], plans: tuple[Plan, ...] = ()) -> Outputs:
        # A plan's guard overlooks forward-mode AD, and some dispatch modes, such as selective checkpointing's.
        if differentiate and (is_dynamo_compiling() or FORWARD_AD[LEVEL] >= 0 or count_dispatch_modes()):
            return otherwise(describe, settings, tensors)
        key = (describe, settings, len(tensors), _chosen_backend() or getenv(_BACKEND))
        try:
            plans = plans or _plans[key]
        except (KeyError, TypeError):  # The latter: a setting is not hashable.
            plans = ()
        for plan in plans:
            if site := plan.match(settings, tensors):
                break
        else:
            return otherwise(describe, settings, tensors)
        if plan is not plans[0] and plan not in plans[:3]:  # A few layouts that alternate would only trade places.
            _move_to_front(key, plan)

        if plan.tracks_grad and differentiate and torch.is_grad_enabled():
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

    return run


def plan_and_run(describe: Describe, settings: Any, tensors: tuple[Any, ...], run: Callable[..., Outputs]) -> Outputs:
    """Make the plan of a call on plain tensors, and have `run` use it."""
    call = describe(*settings, *tensors)
    validate(call)
    if private.MISSING or call.device().type not in ("cpu", "cuda"):
        return run_unplanned(call)
    if _could_change(settings):
        return run(*flattened(call))
    key = (describe, settings, len(tensors), _chosen_backend() or getenv(_BACKEND))
    plan = Plan(describe, settings, tensors, call)
    assert plan.match(settings, tensors), "a plan does not match the call that it was made for"
    _keep(key, plan)
    return run(describe, settings, tensors, (plan,))


# For plain tensors, where autograd has had its turn.
run: Callable[..., Outputs] = runner(
    lambda describe, settings, tensors: plan_and_run(describe, settings, tensors, run), None
)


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
    if next(_bindings) % MAX_LAUNCHES == 0:
        for each in itertools.chain(*_plans.values()):
            each.launches.clear()
            each.guards.clear()
    if launch is not None:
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
    if new is not NOTHING_NEW:
        call = call._replace(
            q_out=call.q_out if new[0] is None else new[0], k_out=call.k_out if new[1] is None else new[1]
        )
    # Like the kernels, this writes to inference tensors in any mode.
    with torch.inference_mode():
        reference.run_on_memory(call.with_outputs() if call.options.inplace else call)


def _reset_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)
