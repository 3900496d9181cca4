"""Rewrite the manual's tables and plots from benchmarks/results: python benchmarks/report.py

A table replaces whatever stands between `<!-- its name -->` and `<!-- end -->`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

ROOT = Path(__file__).parent.parent
RESULTS = {path.stem: json.loads(path.read_text()) for path in (ROOT / "benchmarks/results").glob("*.json")}
RACE, VERBS = RESULTS["race"]["rows"], ("Rope", "rotate")
USUAL, TOKENS = RACE[0]["shape"], (1, 32, 256, 2048, 16384)
JOBS = {
    "norm + rope": "norm + RoPE",
    "rope + store": "RoPE + store, k kept",
    "norm + rope + store only": "norm + RoPE + store",
    "norm + rope + fp8": "norm + RoPE + FP8 store",
    "mrope": "M-RoPE",
}


def table(header: Iterable[Any], rows: Iterable[Iterable[Any]]) -> str:
    header = list(header)
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def us(value: float) -> str:
    return f"{value:.2f}" if value < 10 else f"{value:.1f}" if value < 1000 else f"{value:.0f}"


def raced(job: str, shape: str = USUAL) -> list[dict[str, Any]]:
    return [row for row in RACE if (row["job"], row["shape"]) == (job, shape)]


def rival(row: dict[str, Any]) -> tuple[float, str]:
    return min((time, name) for name, time in row["us"].items() if name not in VERBS)


def spread(values: Iterable[float], form: str) -> str:
    values = list(values)
    return f"{min(values):{form}} to {max(values):{form}}"


def usual() -> str:
    rows = raced("rope")
    names = list(rows[0]["us"])
    shown = [row for row in rows if row["tokens"] in TOKENS]
    times = [["limit", *[us(row["limit"]) for row in shown]]]
    times += [[f"**`{n}`**" if n in VERBS else n, *[us(row["us"][n]) for row in shown]] for n in names]
    ratios = [
        [row["tokens"], *[f"{rival(row)[0] / row['us'][verb]:.2f}x" for verb in VERBS]]
        + [f"{row['limit'] / row['us'][verb]:.0%}" for verb in VERBS]
        for row in rows
    ]
    header = ["Tokens", *[f"`{verb}` / {other}" for other in ("best rival", "limit") for verb in VERBS]]
    return f"{table(['µs at tokens', *TOKENS], times)}\n\nAs speeds:\n\n{table(header, ratios)}"


def fused() -> str:
    lines = []
    for job, title in JOBS.items():
        rows = raced(job)
        for verb in VERBS:
            cells = [f"{us(row['us'][verb])} ({rival(row)[0] / row['us'][verb]:.2f}x)" for row in rows]
            lines.append([f"**{title}**" * (verb == VERBS[0]), f"`{verb}`", *cells])
        lines += [["", name, *[us(row["us"][name]) for row in rows]] for name in rows[0]["us"] if name not in VERBS]
    last = raced("mrope")[-1]
    shares = " and ".join(f"{last['limit'] / last['us'][verb]:.0%} (`{verb}`)" for verb in VERBS)
    note = f"At {last['tokens']} tokens, M-RoPE has {shares} of the limit's speed."
    return f"{table(['µs at tokens', '', *TOKENS], lines)}\n\n{note}"


def shapes() -> str:
    lines = []
    for shape in dict.fromkeys(row["shape"] for row in RACE if row["shape"] != USUAL):
        rows = raced("rope", shape)
        cells = [spread([rival(row)[0] / row["us"][verb] for row in rows], ".2f") for verb in VERBS]
        cells += [", ".join(f"{row['limit'] / row['us'][verb]:.0%}" for row in rows[-2:]) for verb in VERBS]
        lines.append([shape, *cells])
    return table(["Shape", *[f"`{verb}` / {other}" for other in ("best rival", "limit") for verb in VERBS]], lines)


def losses() -> str:
    lost = [(row, verb) for row in RACE for verb in VERBS if rival(row)[0] < row["us"][verb]]
    lines = [
        [r["shape"], r["tokens"], f"`{verb}`", f"{r['us'][verb] / rival(r)[0] - 1:.2%}", rival(r)[1]]
        for r, verb in lost
    ]
    counts = " and ".join(f"`{verb}` in {sum(name == verb for _, name in lost)}" for verb in VERBS)
    return f"Of {len(RACE)} cases, a rival beats {counts}.\n\n" + table(
        ["Shape", "Tokens", "Call", "Slower by", "Than"], lines
    )


def overheads(what: str) -> list[dict[str, Any]]:
    return [row for row in RESULTS["overheads"]["rows"] if row["what"] == what]


def after_matmul() -> str:
    rows = overheads("after matmul")
    lines = [["the matmul alone", *[us(row["matmul"]) for row in rows]]]
    lines += [[f"+ {name}", *[us(row["us"][name]) for row in rows]] for name in rows[0]["us"]]
    return table(["µs at tokens", *[row["tokens"] for row in rows]], lines)


def host() -> str:
    times, (first,), (kernels,) = overheads("host")[0]["us"], overheads("first call"), overheads("kernels")
    lines = [[name, us(time), f"{time / times['vLLM']:.2f}"] for name, time in times.items()]
    return (
        f"{table(['Call', 'µs', 'Time / vLLM'], lines)}\n\n"
        f"A process's first call takes {first['seconds']['cold']} s, "
        f"or {first['seconds']['cached']} s with its kernels on disk; both include importing Triton. "
        f"All lengths from 1 to {kernels['lengths']} tokens compile {kernels['compiled']} kernels for a `Rope`."
    )


def training() -> str:
    lines = [
        [
            row["job"].replace("rope", "RoPE"),
            name,
            us(time),
            f"{row['limit'] / time:.0%}",
            f"{row['peak_mib'][name]:.0f}",
        ]
        for row in RESULTS["training"]["rows"]
        for name, time in row["us"].items()
    ]
    return table(["Job", "Contender", "µs", "Of the limit's speed", "Peak MiB"], lines)


def model() -> str:
    lines = [
        [
            title,
            name,
            f"{r['ms']:.0f}",
            f"{r['speedup']:.2f}x ({spread(r['speedup_range'], '.2f')})",
            f"{r['peak_mib']:.0f}",
        ]
        for key, title in (("generate", "`generate`"), ("train", "Training step"))
        for name, r in RESULTS["model"][key]["results"].items()
    ]
    return table(["Job", "Model", "ms", "Speed: median (range)", "Peak MiB"], lines)


def cpu() -> str:
    found = RESULTS["cpu"]
    races, names = found["races"], list(found["races"][0]["us"])
    header = [f"{race['dtype'].removeprefix('torch.')}, {race['tokens']}" for race in races]
    lines = [[name, *[us(race["us"][name]) if name in race["us"] else "" for race in races]] for name in names]
    for name in ("neg_", "eager", "ONNX Runtime"):
        speeds = [race["speed_relative_to"]["rotate"].get(name) for race in races]
        lines.append([f"**rotate's speed / {name}**", *[f"{speed:.2f}x" if speed else "" for speed in speeds]])
    growth = " and ".join(
        f"{row['time_ratio']['rotate']:.1f} times as long in {row['dtype'].removeprefix('torch.')} "
        f"(`neg_`: {row['time_ratio']['neg_']:.1f})"
        for row in found["scaling"]
    )
    (few, many), first = found["scaling"][0]["tokens"], found["first_call_seconds"]
    versions = ", ".join(f"{name} {version}" for name, version in found["versions"].items())
    return (
        f"{found['processor']} with {found['vectors']}, {found['threads']} threads; {versions}.\n\n"
        f"{table(['µs at dtype, tokens', *header], lines)}\n\n"
        f"Against {few} tokens, {many} take {growth}, and allocate "
        f"{sum(row['bytes_allocated'] for row in found['scaling'])} bytes. A process's first call takes "
        f"{first['cold']['first_call']:.1f} s, most of it to import Numba. A further kernel compiles in "
        f"{first['cold']['further_variant'] * 1e3:.0f} ms, "
        f"or loads from disk in {first['cached']['further_variant'] * 1e3:.0f} ms."
    )


def accuracy() -> str:
    (row,), card = RESULTS["accuracy"]["rows"], RESULTS["accuracy"]["machine"]["card"]
    lines = [[name, f"{error * 1e3:.2f}e-3"] for name, error in row["relative"].items()]
    worst = f"On an {card}, the largest error over all those positions is {row['angle']:.1e}."
    return f"{worst}\n\n{table(['bfloat16 result', 'Relative error'], lines)}"


def machine() -> str:
    return "GPU figures are from one {card}, with torch {torch} and Triton {triton}.".format(
        **RESULTS["race"]["machine"]
    )


def plot() -> None:
    figure, panels = plt.subplots(1, 2, figsize=(11, 3.8), layout="constrained")
    plain, fused_rows = raced("rope"), raced("norm + rope + store only")
    for panel, rows, title in zip(panels, (plain, fused_rows), ("RoPE", "norm + RoPE + cache write"), strict=True):
        tokens = [row["tokens"] for row in rows]
        for name in [name for name in rows[0]["us"] if name != "FlashInfer, no table"]:
            if rows is plain:
                speeds = [100 * row["limit"] / row["us"][name] for row in rows]
            else:
                speeds = [rival(row)[0] / row["us"][name] for row in rows]
            style = (
                {"color": "black", "linewidth": 2.5, "linestyle": "-" if name == "Rope" else "--"}
                if name in VERBS
                else {}
            )
            panel.plot(tokens, speeds, marker=".", label=f"ropekit {name}" if style else name, **style)
        label = "speed, % of negating the same bytes" if rows is plain else "speed, times vLLM's best"
        panel.set(xscale="log", xlabel="tokens", ylabel=label, ylim=0, title=title)
        panel.legend(fontsize=8, ncols=4 if rows is plain else 2, loc="lower center", frameon=False)
        panel.grid(alpha=0.3)
    figure.suptitle(f"{RESULTS['race']['machine']['card']}, bfloat16, heads {USUAL}; higher is better", fontsize=10)
    figure.savefig(ROOT / "docs/speed.png", dpi=110)


TABLES = {
    make.__name__: make
    for make in (machine, usual, fused, shapes, losses, after_matmul, host, training, model, cpu, accuracy)
}


def refreshed(page: str) -> str:
    marked = r"<!-- (\w+) -->\n.*?<!-- end -->"
    return re.sub(marked, lambda found: f"<!-- {found[1]} -->\n{TABLES[found[1]]()}\n<!-- end -->", page, flags=re.S)


if __name__ == "__main__":
    for path in (ROOT / "docs").glob("*.md"):
        if (text := refreshed(path.read_text())) != path.read_text():
            path.write_text(text)
    plot()
