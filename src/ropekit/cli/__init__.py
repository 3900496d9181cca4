"""The `ropekit` command. Only `main` is public."""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from . import bench, machine, model, plot

__all__ = ["main"]

INFO_FORMAT = 1  # of the JSON, with the rules of `bench.FORMAT`


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 1 if ropekit's result is wrong or its call fails, 2 for bad input."""
    try:
        try:
            return _run(argv)
        finally:
            _flush(sys.stdout)  # A full disk shows only now.
    except (ValueError, OSError) as error:
        _say("error", error)
        return 2
    except KeyboardInterrupt:
        return 130


def _run(argv: Sequence[str] | None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.model is None:
        for name in ("plot", "layer_type", "pairing"):
            if getattr(arguments, name, None) is not None:
                parser.error(f"--{name.replace('_', '-')} needs a MODEL")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        return arguments.run(arguments)


def _flush(stream: TextIO | None, text: str = "") -> None:
    if stream is None or stream.closed:
        return
    try:
        print(text, end="", file=stream, flush=True)
    except OSError:
        # Python would try what is left again as it exits, and change the status to 120.
        with contextlib.suppress(OSError):
            stream.close()
        raise


def _info(arguments: argparse.Namespace) -> int:
    if arguments.plot is not None:
        plot.check(arguments.plot)
    if arguments.model is None:
        report = machine.report()
        text = machine.as_text(report)
    else:
        layers = model.read(arguments.model, arguments.layer_type, arguments.pairing)
        report, text = {"layers": list(map(model.report, layers))}, "\n\n".join(map(model.as_text, layers))
    print(json.dumps({"format": INFO_FORMAT, **report}, indent=1) if arguments.json else text)
    if arguments.plot is not None:
        plot.save_wavelengths(layers, arguments.plot)
    return 0


def _bench(arguments: argparse.Namespace) -> int:
    shape = bench.USUAL
    if arguments.model is not None:
        shape = model.shape(model.read(arguments.model, arguments.layer_type, arguments.pairing))
    device = machine.choose_device(arguments.device)
    return bench.run(shape, device, arguments.dtype, arguments.tokens, arguments.quick, arguments.json)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ropekit", description="Fused rotary position embedding kernels for PyTorch.")
    parser.add_argument("--version", action="version", version=f"ropekit {machine.versions()['ropekit']}")
    commands = parser.add_subparsers(required=True, metavar="{info,bench}")
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("model", nargs="?", metavar="MODEL", help="a config file, a model's folder, or a cached Hub id")
    shared.add_argument("--layer-type", metavar="NAME", help="only these layers, in a model that has several types")
    shared.add_argument("--pairing", choices=("half", "interleaved"), help="for a model type that ropekit doesn't know")
    shared.add_argument("--json", action="store_true", help="print JSON instead of a table")

    text = "show the devices and backends, or a model's RoPE"
    info = commands.add_parser("info", parents=[shared], help=text, description=text)
    info.add_argument("--plot", type=Path, metavar="FILE", help="draw each pair's wavelength in a .png, .svg or .pdf")
    info.set_defaults(run=_info)

    text = "check the kernels, then time them beside eager PyTorch, the memory limit and installed rivals"
    race = commands.add_parser("bench", parents=[shared], help=text, description=text)
    race.add_argument("--quick", action="store_true", help="fewer sizes and repeats")
    race.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")
    race.add_argument("--dtype", choices=bench.DTYPES, help="default: bfloat16 on a GPU, float32 on the CPU")
    race.add_argument("--tokens", type=_counts, metavar="N,N", help="the sizes to time")
    race.set_defaults(run=_bench)
    return parser


def _counts(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    # A leading zero is the tail of a number such as 16,000.
    if not all(re.fullmatch("[1-9][0-9]*", word) for word in words):
        raise argparse.ArgumentTypeError(f"expected positive whole numbers such as 1,256,4096, got {text!r}")
    return list(dict.fromkeys(map(int, words)))


def _say(kind: str, message: object) -> None:
    text = re.sub(r"pairing='(\w+)'", r"--pairing \1", str(message).removeprefix("ropekit: "))
    if re.search(r"pass \w+=", text):
        text += " (only Rope.from_config takes that argument; for this command, edit a copy of the config)"
    with contextlib.suppress(OSError):  # There is nowhere left to say it.
        _flush(sys.stderr, f"ropekit: {kind}: {text}\n")
