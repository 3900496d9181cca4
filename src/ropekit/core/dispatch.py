"""The way in: look a call's plan up and launch it, or hand the call to autograd, an operator or the reference."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch._C import _increment_version, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .. import backends
from ..backends import reference
from . import routes
from .call import Outputs
from .layout import Launch
from .match import Site
from .plan import Describe, Plan
from .validate import check_indices, validate

MAX_KEYS, MAX_PLANS_A_KEY, MAX_LAUNCHES = 256, 32, 4096
NOTHING_NEW = (None, None)

_plans: dict[tuple[Any, ...], tuple[Plan, ...]] = {}
# Allocators hand out the same addresses step after step, so checked and packed launches are worth keeping.
_launches: dict[tuple[Plan, Site], Launch] = {}
_lock = threading.Lock()

_chosen_backend = backends.chosen.get
# os.environ.get would cost a fifth of a call.
_getenv = os.environ._data.get  # type: ignore[attr-defined]
_BACKEND, _CHECK = map(os.environ.encodekey, ("ROPEKIT_BACKEND", "ROPEKIT_CHECK"))


def run(describe: Describe, settings: Any, tensors: tuple[Any, ...], in_operator: bool = False) -> Outputs:
    """Carry out `describe(settings, *tensors)`, and return the results of q and k where they are new tensors.

    `describe` must be a module-level function and `settings` hashable: together they key the plans. Once a plan
    exists, `describe` is not called, and this function is all the Python that a call runs.
    """
    # A plan's guard overlooks forward-mode AD, and some dispatch modes, such as selective checkpointing's.
    if is_dynamo_compiling() or ((forward_ad._current_level >= 0 or _len_torch_dispatch_stack()) and not in_operator):
        return routes.indirect(describe(settings, *tensors))
    key = (describe, settings, in_operator, len(tensors), _chosen_backend() or _getenv(_BACKEND))
    try:
        plans = _plans.get(key, ())
    except TypeError:
        validate(describe(settings, *tensors))  # names the option that is not hashable
        raise

    for plan in plans:
        if site := plan.match(*tensors):
            break
    else:
        call = describe(settings, *tensors)
        if not in_operator and not routes.is_plain(call):
            return routes.indirect(call)
        validate(call)
        plan = Plan(describe, settings, tensors, call.q.device)
        site = plan.match(*tensors)
    if not plans or plan is not plans[0]:
        _move_to_front(key, plan, plans)

    if plan.tracks_grad and torch.is_grad_enabled() and not in_operator:
        return routes.differentiable(describe(settings, *tensors))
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

    launch = _launches.get((plan, site)) or _bind(plan, site)
    if launch is None or _getenv(_CHECK):
        _run_checked(describe, settings, tensors, new, launch)
    elif launch():
        check_indices(describe(settings, *tensors))
    if plan.written is not None:
        _increment_version(plan.written(tensors))
    return new


def _move_to_front(key: tuple[Any, ...], plan: Plan, plans: tuple[Plan, ...]) -> None:
    if plan in plans[:3]:
        return  # A few layouts that alternate would only trade places.
    with _lock:
        if key not in _plans and len(_plans) >= MAX_KEYS:
            del _plans[next(iter(_plans))]
        _plans[key] = (plan, *[other for other in plans if other is not plan])[:MAX_PLANS_A_KEY]


def _bind(plan: Plan, site: Site) -> Launch | None:
    launch = plan.bind(site[2:], site[0], site[1])
    if launch is not None:
        if len(_launches) >= MAX_LAUNCHES:
            _launches.clear()
        _launches[plan, site] = launch
    return launch


def _run_checked(
    describe: Describe, settings: Any, tensors: Sequence[Any], new: Outputs, launch: Launch | None
) -> None:
    """The slower ending: check the indices where that is free or asked for, then launch or use the reference."""
    call = describe(settings, *tensors)
    asked = os.environ.get("ROPEKIT_CHECK", "0") not in ("", "0")
    if call.q.is_cpu or (asked and not (call.q.is_cuda and torch.cuda.is_current_stream_capturing())):
        check_indices(call)
    if launch is not None:
        launch()
        return
    outputs = {name: out for name, out in zip(("q_out", "k_out"), new, strict=True) if out is not None}
    with torch.no_grad():
        reference.run(call._replace(**outputs).with_outputs())


def _reset_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)
