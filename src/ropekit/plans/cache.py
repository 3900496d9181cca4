"""Finding a call's plan and launching it. Once a plan exists, `run` is all that a call runs."""

from __future__ import annotations

import functools
import os
import random
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ..backends import reference
from ..call import private, values
from ..call.description import Call, Describe, Outputs, flattened
from ..call.layout import Launch
from ..call.private import FORWARD_AD, LEVEL, count_dispatch_modes, getenv
from ..call.validate import validate
from . import choice, overlap
from .generated import Site
from .plan import Plan

MAX_PLANS, MAX_PLANS_A_KEY, MAX_LAUNCHES = 1024, 256, 2048

_plans: dict[tuple[Any, ...], tuple[Plan, ...]] = {}
# Allocators hand out the same addresses step after step, so each plan keeps its checked and packed launches.
_bound: list[tuple[dict[Site, Launch], Site]] = []
_shown: set[tuple[Any, ...]] = set()
_lock = threading.Lock()
_random = random.Random(0)

_chosen_backend = choice.chosen.get
_BACKEND, _CHECK = map(private.env_key, ("ROPEKIT_BACKEND", "ROPEKIT_CHECK"))

Run = Callable[[Describe, tuple[Any, ...], tuple[Any, ...]], Outputs]
Differentiate = Callable[[Call], Outputs]


def runner(otherwise: Run, differentiate: Differentiate | None) -> Run:
    """A function that carries out `describe(*settings, *tensors)`, and returns q's and k's results where they are new.

    It runs the call's plan, without calling `describe`, or else hands its arguments to `otherwise`. `describe` must be
    a module-level function, since it keys the plans together with the settings. With `differentiate`, it also stands
    aside while PyTorch watches, and hands over the calls that need a gradient.
    """

    def run(describe: Describe, settings: Any, tensors: tuple[Any, ...]) -> Outputs:
        # A plan's guard overlooks forward-mode AD, and some dispatch modes, such as selective checkpointing's.
        if differentiate and (is_dynamo_compiling() or FORWARD_AD[LEVEL] >= 0 or count_dispatch_modes()):
            return otherwise(describe, settings, tensors)
        key = (describe, settings, len(tensors), _chosen_backend() or getenv(_BACKEND))
        try:
            plans = _plans[key]
        except (KeyError, TypeError):  # The latter: a setting is not hashable.
            plans = ()
        for plan in plans:
            if new := plan.run(settings, tensors, differentiate):
                # A few layouts that alternate would only trade places, so they seldom move.
                if plan is not plans[0] and (plan not in plans[:3] or _random.random() < 1 / 32):
                    _move_to_front(key, plan)
                return new
        return otherwise(describe, settings, tensors)

    return run


def plan_and_run(
    describe: Describe, settings: Any, tensors: tuple[Any, ...], differentiate: Differentiate | None = None
) -> Outputs:
    """Make the plan of a call on plain tensors, and run it."""
    call = describe(*settings, *tensors)
    validate(call)
    if private.MISSING or call.device().type not in ("cpu", "cuda"):
        return run_unplanned(call)
    if _could_change(settings):
        return runner(functools.partial(plan_and_run, differentiate=differentiate), differentiate)(*flattened(call))
    plan = Plan(describe, settings, tensors, call, _finish)
    _keep((describe, settings, len(tensors), _chosen_backend() or getenv(_BACKEND)), plan)
    new = plan.run(settings, tensors, differentiate)
    assert new, "a plan does not match the call that it was made for"
    return new


# For plain tensors that autograd has already seen.
run = runner(plan_and_run, None)


def run_unplanned(call: Call) -> Outputs:
    """A valid call in the reference, where there can be no plan: on other devices, or without PyTorch's fast parts."""
    warn_unplanned(call.device())
    check_tables_unplanned(call)
    complete = call.with_outputs()
    if call.writes():
        overlap.check_storages(complete)
    _run_checked(complete, (None, None), None)
    return call.new_outputs(complete)


def check_tables_unplanned(call: Call) -> None:
    """Where reading may be slow, as on a lazy device, tables are trusted once their like has shown its pairs."""
    if values.is_half_wide(call) and values.can_wait(call):
        layout = call.device(), call.cos.dtype, call.cos.dim(), int(call.cos.shape[-1])
        if (call.device().type in ("cpu", "cuda") or layout not in _shown) and values.shows_pairs(call):
            _shown.add(layout)


def warn_unplanned(device: torch.device) -> None:
    if private.MISSING:
        choice.fall_back(f"torch {torch.__version__} or this Python lacks {', '.join(private.MISSING)}")
    else:
        choice.fall_back(f"there is no kernel for {device.type} tensors")


def _could_change(setting: object) -> bool:
    """Whether it is or holds something that no key can stand for, such as a tensor that is used as a flag."""
    if isinstance(setting, tuple):
        return any(map(_could_change, setting))
    return isinstance(setting, torch.Tensor) or not isinstance(setting, Hashable)


def _keep(key: tuple[object, ...], plan: Plan) -> None:
    """When the cache is full, a random plan goes. Dropping the oldest would drop each just before its use."""
    with _lock:
        if len(_plans.get(key, ())) >= MAX_PLANS_A_KEY:
            _drop_one(key)
        elif sum(map(len, _plans.values())) >= MAX_PLANS:
            _drop_one(_random.choice(list(_plans)))
        _plans[key] = (plan, *_plans.get(key, ()))


def _move_to_front(key: tuple[object, ...], plan: Plan) -> None:
    with _lock:
        if plan in (plans := _plans.get(key, ())):
            place = plans.index(plan)
            _plans[key] = (plan, *plans[:place], *plans[place + 1 :])


def _drop_one(key: tuple[object, ...]) -> None:
    global _bound
    plans = list(_plans.pop(key))
    dropped = plans.pop(_random.randrange(len(plans)))
    _bound = [each for each in _bound if each[0] is not dropped.launches]
    if plans:
        _plans[key] = tuple(plans)


def _finish(plan: Plan, site: Site, settings: Any, tensors: tuple[Any, ...], new: Outputs) -> None:
    """The ending of a call that has no launch yet, or whose values need a look."""
    launch = plan.launches.get(site) or _bind(plan, site)
    if launch and not (plan.doubts_tables or getenv(_CHECK) or (plan.screen and plan.screen(tensors))):
        return launch()
    call = plan.describe(*settings, *tensors)
    if plan.doubts_tables and values.can_wait(call):
        plan.doubts_tables = not values.shows_pairs(call)
    return _run_checked(call, new, launch)


def _bind(plan: Plan, site: Site) -> Launch | None:
    """When the cache is full, a random launch goes."""
    launch = plan.bind(site)
    if launch is not None and not plan.doubts_tables:
        plan.launches[site] = launch
        (bound := _bound).append((plan.launches, site))
        if len(bound) > MAX_LAUNCHES:
            launches, old = bound.pop(int(_random.random() * MAX_LAUNCHES))
            launches.pop(old, None)
    return launch


def _run_checked(call: Call, new: Outputs, launch: Launch | None) -> None:
    """Check the values where that is free or asked for, then launch or use the reference."""
    if values.are_checked(call.device().type == "cpu") and values.can_wait(call):
        values.check_values(call)
    if launch is not None:
        launch()
        return
    if new[0] is not None or new[1] is not None:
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
