"""Rewrite the manual's tables and its plot from benchmarks/results, or print all that some results files hold.

    python benchmarks/report.py
    python benchmarks/report.py benchmarks/results/H200/race.json

A table replaces whatever stands between `<!-- its name -->` and `<!-- end -->`. Each card has a folder of results.
"""

from __future__ import annotations

import argparse
import json
import re
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results"
VERBS = ("Rope", "rotate")
Row = dict[str, Any]


def rows_of(benchmark: str, **wanted: Any) -> list[Row]:
    """From every card that ran it, each with its "card"."""
    paths = sorted(RESULTS.glob(f"*/{benchmark}.json"), reverse=True)
    rows = [row | {"card": path.parent.name} for path in paths for row in json.loads(path.read_text())["rows"]]
    return [row for row in rows if wanted.items() <= row.items()]


def grouped(rows: Iterable[Row], *keys: str) -> dict[tuple[Any, ...], list[Row]]:
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in keys), []).append(row)
    return groups


def table(header: Iterable[Any], rows: Iterable[Iterable[Any]]) -> str:
    header = list(header)
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def us(value: float) -> str:
    return f"{value:.2f}" if value < 10 else f"{value:.1f}" if value < 1000 else f"{value:.0f}"


def spread(values: Iterable[float], form: str = ".2f") -> str:
    values = sorted(values)
    return " to ".join(dict.fromkeys(format(value, form) for value in (values[0], values[-1])))


def best_rival(row: Row) -> float:
    return min(time for name, time in row["us"].items() if not name.startswith(VERBS))


def by_tokens(rows: list[Row], lines: dict[str, Callable[[Row], str]], *keys: str) -> str:
    """A column for each number of tokens, and these lines for each group of rows."""
    counts, body = sorted({row["tokens"] for row in rows}), []
    for group, own in grouped(rows, *keys).items():
        for index, (name, cell) in enumerate(lines.items()):
            cells = {row["tokens"]: cell(row) for row in own}
            body.append([*(group if index == 0 else [""] * len(group)), name, *[cells.get(n, "") for n in counts]])
    return table([*map(str.capitalize, keys), "Tokens:", *counts], body)


def _speedups(rows: list[Row], variants: list[str], detail: Callable[[Row], str]) -> str:
    lines = []
    for (part, model, card), own in grouped([row for row in rows if "us" in row], "part", "model", "card").items():
        cells = {row["variant"]: f"{row['speedup']:.2f}x{detail(row)}" for row in own}
        time = f"{us(own[0]['us'] / 1e3)}{detail(own[0])}"
        lines.append([part, model, card, time, *[cells.get(variant, "") for variant in variants]])
    return table(["Job", "Shape", "Card", "Stock, ms", *variants], lines)


def _peak(row: Row) -> str:
    return f" ({row['peak_mib']:.0f})"


def language_models() -> str:
    rows = [row for part in ("generate", "whole", "decode", "train") for row in rows_of("model", part=part)]
    rows += [row | {"part": "train, compiled"} for row in rows_of("compiled", part="train")]
    variants = ["patch", "fuse_projection", "as sm_80", "packed"]
    return _speedups(rows, variants, lambda row: _peak(row) * (row["part"] == "train"))


def diffusion() -> str:
    return _speedups(rows_of("diffusion"), ["patch", "patch, fuse_norm=False"], _peak)


def vllm() -> str:
    def cell(name: str, row: Row, stock: Row) -> str:
        ours, theirs = ([statistics.median(own) for own in each.get(name, {}).values()] for each in (row, stock))
        pairs = zip(ours, theirs, strict=True)
        return ", ".join(f"{a / b if name == 'tokens_per_s' else b / a:.2f}x" for a, b in pairs)

    names, lines = ("decode_us", "prefill_us", "tokens_per_s", "first_token_us", "uncaptured_us"), []
    words = {"projection": "The plugin", "launch": "Without its projection", "stock,AGAIN=1": "A second stock engine"}
    words["projection,ROPEKIT_PDL=1"] = "With `ROPEKIT_PDL=1`"
    for (model, card), (stock, *others) in grouped(rows_of("vllm"), "model", "card").items():
        step = ", ".join(f"{statistics.median(own):.0f}" for own in stock.get("decode_us", {}).values())
        for row in others:
            gaps = ", ".join(f"{row['logprobs'][way]['mean']:.3f}" for way in ("together", "yardstick"))
            cells = [cell(name, row, stock) for name in names]
            lines.append([model, card, words.get(row["variant"], row["variant"]), step, *cells, gaps])
    header = ["Stock's decode, µs", "Decode", "Prefill", "Tokens a second", "First token", "Outside graphs", "Gaps"]
    return table(["Shape", "Card", "Variant", *header], lines)


def _speed(row: Row, verb: str) -> str:
    return f"{best_rival(row) / row['us'][verb]:.2f}x"


def _time_and_speed(row: Row) -> str:
    return f"{us(row['us']['Rope'])} ({_speed(row, 'Rope')})"


def between() -> str:
    lines = {"`Rope`": _time_and_speed, "`rotate`": lambda row: _speed(row, "rotate")}
    return by_tokens(rows_of("between"), lines, "job", "card")


def mla() -> str:
    def cell(row: Row) -> str:
        cards = rows_of("mla", job=row["job"], tokens=16384) * (row["tokens"] == 16384)
        limits = [f", {own['limit'] / own['us']['Rope']:.0%} of an {own['card']}'s limit" for own in cards]
        return _time_and_speed(row) + "".join(limits)

    return by_tokens(rows_of("mla", card="H100"), {"`Rope`": cell}, "job", "card")


def onnx_runtime() -> str:
    def cell(row: Row) -> str:
        return "{median:.2f}x ({low:.2f} to {high:.2f})".format(**row["speed"])

    return by_tokens(json.loads((RESULTS / "cpu_onnx.json").read_text())["rows"], {"`rotate`": cell}, "threads")


def back_to_back() -> str:
    def speeds(rows: list[Row], suffix: str = "") -> str:
        return spread(best_rival(row) / row["us"][verb + suffix] for row in rows for verb in VERBS)

    groups = {job: own for (job,), own in grouped(rows_of("race", part="serving", card="H100"), "job").items()}
    if shapes := rows_of("race", part="shapes"):
        groups[f"RoPE in {len(grouped(shapes, 'job'))} other shapes"] = shapes
    lines = []
    for job, rows in groups.items():
        small, large = ([row for row in rows if (row["tokens"] <= 256) == is_small] for is_small in (True, False))
        shares = spread([row["limit"] / row["us"]["Rope"] for row in rows if row["tokens"] == 16384], ".0%")
        for row in rows_of("race", job=job, card="H200", tokens=16384):
            shares += f"; {row['limit'] / row['us']['Rope']:.0%} on an H200"
        lines.append([job, speeds(small), speeds(small, ", PDL"), speeds(large), shares])
    header = ["Job", "1 to 256 tokens", "The same, `ROPEKIT_PDL=1`", "2048 and 16384", "`Rope` of the limit, at 16384"]
    return table(header, lines)


def norms() -> str:
    lines = []
    for step in rows_of("training"):
        rows = rows_of("race", part="norms", job=step["job"], card=step["card"])
        cells = ["", ""]
        if rows:
            cells[0] = spread(row["us"]["torch.compile"] / row["us"]["rotate"] for row in rows)
            cells[1] = f"{rows[-1]['limit'] / rows[-1]['us']['rotate']:.0%}"
        time, peak = step["us"], step["peak_mib"]
        cells += [f"{time['torch.compile'] / time['rotate']:.2f}", f"{step['limit'] / time['rotate']:.0%}"]
        lines.append([step["job"], step["card"], *cells, f"{peak['rotate']:.0f} ({peak['torch.compile']:.0f})"])
    header = ["Forward, over torch.compile", "Of the limit", "With backward", "Of the limit", "Peak MiB"]
    return table(["Norm", "Card", *header], lines)


def projection() -> str:
    lines, rivals = [], ("packed matmul + rotation", "three matmuls + rotation")
    for group, rows in grouped(rows_of("projection"), "model", "card").items():
        few, many = ([row["us"] for row in rows if (row["tokens"] <= 16) == is_few] for is_few in (True, False))
        cells = [spread(own[rival] / own["fuse_projection"] for own in few) for rival in rivals]
        cells.append(spread([rows[0]["limit"] / own["fuse_projection"] for own in few], ".0%"))
        cells.append(spread(own[rivals[1]] / own["fuse_projection"] for own in many))
        joined = [row["us"] for row in rows_of("projection_sm80", model=group[0]) if row["tokens"] <= 256]
        cells.append(", ".join(spread(own[rival] / own["fuse_projection"] for own in joined) for rival in rivals))
        lines.append([group[0] + " *" * (not rows[0]["tuned"]), group[1], us(few[0]["fuse_projection"]), *cells])
    header = ["µs at 1 token", "To 16: over one matmul", "Over three", "Of the limit", "32 to 2048: over three"]
    return table(["Shape", "Card", *header, "As sm_80, to 256: over one, over three"], lines)


def host() -> str:
    (times, *_), (first, *_), (kernels, *_) = (rows_of("overheads", what=w) for w in ("host", "first call", "kernels"))
    return (
        f"{table(times['us'], [map(us, times['us'].values())])}\n\n"
        f"That is on the {times['card']}'s host. There a process's first call takes {first['seconds']['cold']} s, "
        f"or {first['seconds']['cached']} s with its kernels on disk; both include importing Triton. "
        f"All lengths from 1 to {kernels['lengths']} tokens compile {kernels['compiled']} kernels for a `Rope`."
    )


def cpu() -> str:
    def figure(runs: Row | None) -> str:
        return "" if runs is None else f"{runs['median']:.2f} ({runs['low']:.2f} to {runs['high']:.2f})"

    found, lines = json.loads((RESULTS / "cpu.json").read_text()), []
    for (dtype, tokens), races in grouped(found["races"], "dtype", "tokens").items():
        speeds = [race["speed_relative_to"] for race in races]
        pairs = [("rotate", "neg"), ("Rope + norm", "neg"), ("rotate", "eager"), ("rotate", "torch.compile")]
        cells = [figure(speeds[0][ours].get(theirs)) for ours, theirs in pairs]
        time = us(races[0]["us"]["rotate"]["median"])
        lines.append([dtype.removeprefix("torch."), tokens, time, *cells])
    header = ["dtype", "Tokens", "µs", "`neg_`", "`neg_`, with the norm", "Eager", "torch.compile"]
    versions = ", ".join(f"{name} {version}" for name, version in found["versions"].items())
    cold, cached = (found["first_call_seconds"][state] for state in ("cold", "cached"))
    return (
        f"{table(header, lines)}\n\n"
        f"That is on an {found['processor']} with {found['vectors']} and {found['threads']} threads; {versions}. "
        f"A process's first call takes {cold['first_call']['median']:.1f} s, most of it to import Numba. "
        f"A further kernel compiles in {cold['further_variant']['median'] * 1e3:.0f} ms, "
        f"or loads from disk in {cached['further_variant']['median'] * 1e3:.0f} ms."
    )


def accuracy() -> str:
    row = rows_of("accuracy")[0]
    lines = [[name, f"{error * 1e3:.2f}e-3"] for name, error in row["relative"].items()]
    worst = f"where the largest error of `Rope`'s cos and sin at any position up to 2^24 is {row['angle']:.1e}."
    return f"{table(['bfloat16 result', 'Relative error'], lines)}\n\nThat is on an {row['card']}, {worst}"


def plot() -> None:
    groups = grouped([row for row in rows_of("between") if "RoPE" in row["job"]], "card", "job")
    cards = len({card for card, _ in groups})
    figure, panels = plt.subplots(cards, 3, figsize=(11, 0.8 + 2.7 * cards), sharey=True, layout="constrained")
    colours: dict[str, str] = {}
    for panel, ((card, job), rows) in zip(panels.flat, groups.items(), strict=True):
        for name in [name for name in rows[0]["us"] if "," not in name and name != "Rope again"]:
            style = {"color": "black", "linestyle": "-" if name == "Rope" else "--"} if name in VERBS else {}
            style = style or {"color": colours.setdefault(name, f"C{len(colours)}"), "marker": "."}
            times = [row["us"][name] / row["us"]["Rope"] for row in rows]
            panel.plot(
                [row["tokens"] for row in rows], times, label=f"ropekit {name}" if name in VERBS else name, **style
            )
        panel.set(xscale="log", xlabel="tokens", title=f"{job}, {card}")
        panel.grid(alpha=0.3)
    figure.supylabel("time added, over Rope's", fontsize=10)
    figure.suptitle("Between two matmuls: 32 + 8 heads of 128 in bfloat16; lower is better", fontsize=10)
    figure.legend(*panels.flat[0].get_legend_handles_labels(), loc="outside lower center", ncols=8, frameon=False)
    figure.savefig(ROOT / "docs/speed.png", dpi=110)


MAKERS = [language_models, diffusion, vllm, between, back_to_back, norms, projection, host, cpu]
TABLES = {make.__name__: make for make in (*MAKERS, accuracy, mla, onnx_runtime)}


def refreshed(page: str) -> str:
    marked = r"<!-- (\w+) -->\n.*?<!-- end -->"
    return re.sub(marked, lambda found: f"<!-- {found[1]} -->\n{TABLES[found[1]]()}\n<!-- end -->", page, flags=re.S)


def everything(path: Path) -> str:
    """A GPU benchmark's rows, with a column for each contender."""
    rows = json.loads(path.read_text())["rows"]
    rows = [row | row.pop("us") if isinstance(row.get("us"), dict) else row for row in rows]
    header = dict.fromkeys(name for row in rows for name in row)
    return table(header, [[row.get(name, "") for name in header] for row in rows])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path)
    if files := parser.parse_args().files:
        print(*map(everything, files), sep="\n\n")
    else:
        for path in (ROOT / "docs").glob("*.md"):
            if (text := refreshed(path.read_text())) != path.read_text():
                path.write_text(text)
        plot()
