"""`ropekit bench`: check each call, time it, and report."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ..plans import choice
from . import machine, rivals, workload
from .limit import limit_clock
from .text import progress, table
from .timing import Clock, medians
from .workload import Rotation, Shape, Workload

FORMAT = 1  # of the JSON. New keys keep it; a key that goes or changes its meaning raises it.
USUAL = Shape(32, 8, 128, 128, "half")
DTYPES = ("bfloat16", "float16", "float32")
TOKENS = {"cuda": (1, 32, 256, 2048, 16384), "cpu": (1, 16, 128, 1024, 4096)}

LEGEND = """\
Each call is compared only with those that write as it does.
in place: q and k are overwritten. eager takes four operators for each, and the limit only moves as many bytes.
new tensors: q and k are left alone. eager is x * cos + rotate_half(x) * sin, as models write it.
eager gets its rows of cos and sin ready, rotate looks them up, and Rope computes them."""

Row = dict[str, Any]


class Contender(NamedTuple):
    name: str
    kind: str
    build: Callable[[Workload], Rotation] | None  # None for the limit, which rotates nothing
    inplace: bool = True


OWN = (
    Contender("Rope", "ropekit", partial(workload.rope, inplace=True)),
    Contender("rotate", "ropekit", partial(workload.with_table, inplace=True)),
    Contender("eager, in place", "eager", partial(workload.eager, inplace=True)),
    Contender("limit", "limit", None),
    Contender("Rope, new tensors", "ropekit", partial(workload.rope, inplace=False), False),
    Contender("rotate, new tensors", "ropekit", partial(workload.with_table, inplace=False), False),
    Contender("eager", "eager", partial(workload.eager, inplace=False), False),
)


def run(
    shape: Shape, device: torch.device, dtype: str | None, sizes: Sequence[int] | None, quick: bool, as_json: bool
) -> int:
    backend = machine.backend(device)
    if reason := choice.unavailable(backend, device):
        raise ValueError(f"backend {backend!r} was asked for, but {reason}")
    dtype = dtype or ("bfloat16" if device.type == "cuda" else "float32")
    sizes = sizes or TOKENS[device.type][:: 2 if quick else 1]
    report: dict[str, Any] = {
        "format": FORMAT,
        "versions": machine.versions(),
        "device": str(device),
        "device_name": machine.device_name(device),
        "threads": torch.get_num_threads(),
        "backend": backend,
        "dtype": dtype,
        "shape": shape._asdict(),
        "quick": quick,
    }
    found = [Contender(rival.name, "rival", rival.load) for rival in rivals.installed(device)]
    # A kernel that crashes takes the process's GPU context with it, so each size is first run without the rivals.
    steps = {f"{tokens} tokens": (tokens, [*OWN]) for tokens in sizes}
    steps |= {f"{tokens} tokens, with the rivals": (tokens, [*OWN, *found]) for tokens in sizes if found}
    if device.type == "cuda":
        torch.cuda.set_device(device)
    rows: dict[int, list[Row]] = {}
    with contextlib.redirect_stdout(sys.stderr), contextlib.closing(progress(steps)) as shown:  # Rivals log to stdout.
        for tokens, contenders in shown:
            new = _race(shape, getattr(torch, dtype), tokens, device, contenders, rounds=3 if quick else 9)
            crashed = tokens in rows and any(row["status"] == "failed" for row in new[: len(OWN)])
            rows[tokens] = rows[tokens] + new[len(OWN) :] if crashed else new
    report["results"] = [row for tokens in sizes for row in _compared(rows[tokens])]
    print(json.dumps(report, indent=1) if as_json else _as_text(report))
    return int(any(row["kind"] == "ropekit" and row["status"] != "ok" for row in report["results"]))


def _race(
    shape: Shape, dtype: torch.dtype, tokens: int, device: torch.device, contenders: Sequence[Contender], rounds: int
) -> list[Row]:
    """One size's rows. Another library can raise anything, and a size may not fit the memory."""
    rows = {each.name: _row(tokens, each) for each in contenders}
    clocks: dict[str, Clock] = {}
    # Enough for tables, products and sums that are all rounded to the dtype, and for Rope's own cos and sin.
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5)
    try:
        if device.type == "cuda":
            torch.cuda.empty_cache()  # Earlier graphs' memory cannot be released during a capture.
        x = Workload(shape, dtype, tokens, device)
        for name, _, build, _ in contenders:
            try:
                if build is None:
                    clocks[name] = limit_clock(x)
                elif fault := x.fault(call := build(x), tolerance):
                    rows[name] |= {"status": "wrong", "reason": fault}
                else:
                    clocks[name] = x.clock(call)
            except Exception as failure:
                rows[name] |= _failed(failure)
        for name, us in medians(clocks, rounds).items():
            rows[name] |= {"us": us, "gb_per_s": x.bytes_moved() / us / 1e3}
    except Exception as failure:
        return [row | _failed(failure) if row["status"] == "ok" else row for row in rows.values()]
    return list(rows.values())


def _row(tokens: int, contender: Contender) -> Row:
    row: Row = {"tokens": tokens, "name": contender.name, "kind": contender.kind, "inplace": contender.inplace}
    return row | {"status": "ok", "reason": None, "us": None, "gb_per_s": None}


def _failed(failure: Exception) -> Row:
    first_line = str(failure).strip().partition("\n")[0]
    return {"status": "failed", "reason": f"{type(failure).__name__}: {first_line}"}


def _compared(rows: list[Row]) -> list[Row]:
    """One size's rows, each with the baselines' times over its own."""

    def speedup(row: Row, kind: str, inplace: bool) -> float | None:
        times = [other["us"] for other in rows if (other["kind"], other["inplace"]) == (kind, inplace) and other["us"]]
        return min(times) / row["us"] if times and row["us"] else None

    for row in rows:
        row["vs_matching_eager"] = speedup(row, "eager", row["inplace"])
        row["vs_eager"] = speedup(row, "eager", False)
        row["vs_limit"] = speedup(row, "limit", True)
        row["vs_rival"] = speedup(row, "rival", True)
    return rows


def _as_text(report: dict[str, Any]) -> str:
    shape, results = Shape(**report["shape"]), report["results"]
    clock = f"wall time, threads: {report['threads']}" if report["device"] == "cpu" else "GPU time"
    rotated = f", {shape.rotary_dim} rotated" if shape.rotary_dim < shape.head_dim else ""
    heading = (
        f"{report['device_name']} ({report['device']}), {report['backend']} backend, {clock}\n"
        f"{shape.q_heads} + {shape.k_heads} heads of {shape.head_dim}{rotated}, {shape.pairing} pairs, "
        f"{report['dtype']}"
    )
    columns = {"us": ("us", "{:,.2f}"), "gb_per_s": ("GB/s", "{:,.1f}")}
    columns |= {"vs_matching_eager": ("vs eager", "{:.2f}x"), "vs_limit": ("of limit", "{:.0%}")}
    if any(row["vs_rival"] for row in results):
        columns["vs_rival"] = ("vs best rival", "{:.2f}x")
    lines = [["tokens", "writes", "call", "check", *[title for title, _ in columns.values()]]]
    for tokens, inplace in dict.fromkeys((row["tokens"], row["inplace"]) for row in results):
        labels = [str(tokens), "in place"] if inplace else ["", "new tensors"]
        if inplace and len(lines) > 1:
            lines.append([""] * len(lines[0]))
        for row in [row for row in results if (row["tokens"], row["inplace"]) == (tokens, inplace)]:
            alike = row if inplace else row | {"vs_limit": None, "vs_rival": None}
            figures = [form.format(alike[key]) if alike[key] else "" for key, (_, form) in columns.items()]
            check = "" if (row["kind"], row["status"]) == ("limit", "ok") else row["status"]
            lines.append([*labels, row["name"].partition(",")[0], check, *figures])
            labels = ["", ""]
    notes = list(dict.fromkeys(f"{row['name']} {row['status']}: {row['reason']}" for row in results if row["reason"]))
    if not any(row["kind"] == "rival" for row in results):
        notes.append("No rival library for this device is installed.")
    return "\n\n".join([heading, table(lines, right={0, *range(4, len(lines[0]))}), "\n".join([LEGEND, *notes])])
