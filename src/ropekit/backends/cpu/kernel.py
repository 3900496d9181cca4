"""A variant's code: `launch` checks the indices and shares the tokens among threads, and `work` does a share."""

from __future__ import annotations

from ...call.operands import OPERANDS, Kind
from . import formats, ir, norm
from .backward import backward
from .forward import forward
from .ir import Function, Value
from .rows import LANES
from .shift import shift
from .variant import Arguments, Token, Variant


def source(variant: Variant) -> str:
    """LLVM IR that defines `i32 @launch(ptr arguments)`."""
    return ir.module(_launch(variant), _work(variant))


def _launch(variant: Variant) -> Function:
    f = Function("i32 @launch(ptr %arguments)")
    args = Arguments(variant, Value(f, "ptr", 1, "%arguments"))
    _check_indices(args)

    count, grain = args.get("tokens"), args.get("grain")
    parallel_for = args.get("pool", kind="ptr").load("i64")
    with f.when(count.test(">", grain) & parallel_for.test("!=", 0)):
        items = f"i64 0, {_shares(args)}, {f.integer(1) if _sums(args) else grain}"
        f.write(f"call i32 {parallel_for.cast('inttoptr', 'ptr').name}({items}, ptr @work, ptr %arguments)")
        f.write("ret i32 0")
    f.write(f"call void @work(i64 0, {_shares(args)}, ptr %arguments)\nret i32 0")
    return f


def _check_indices(args: Arguments) -> None:
    f, looks_up = args.f, "cos" in args and "positions" in args
    if not looks_up and "slots" not in args:
        return
    for index in f.range(0, args.get("tokens")):
        token = Token(args, index)
        if looks_up:
            for axis in f.range(0, args.get("positions.shape", 0)):
                row = token.position(axis)
                with f.when(row.test("<", 0) | row.test(">=", args.get("cos.shape", 0))):
                    f.write("ret i32 1")
        if "slots" in args:
            capacity = args.get("k_cache.shape", 0) * args.get("k_cache.shape", 1)
            with f.when(token.slot().test(">=", capacity)):
                f.write("ret i32 1")


def _sums(args: Arguments) -> list[str]:
    return [name for name in args.operands if OPERANDS[name].kind is Kind.SUMS]


def _shares(args: Arguments) -> Value:
    """A share is a token, or a chunk of tokens with its own sums: those must not depend on the number of threads."""
    sums = _sums(args)
    return args.get(f"{sums[0]}.shape", 0) if sums else args.get("tokens")


def _work(variant: Variant) -> Function:
    f = Function("internal void @work(i64 %begin, i64 %end, ptr %arguments)")
    args = Arguments(variant, Value(f, "ptr", 1, "%arguments"))
    norm.decode_shared(args)
    for share in f.range(Value(f, "i64", 1, "%begin"), Value(f, "i64", 1, "%end")):
        if "q_grad" not in args and "k_grad" not in args:
            (shift if variant.shift else forward)(Token(args, share))
            continue
        _zero_sums(args, share)
        tokens, shares = args.get("tokens"), _shares(args)
        start, stop = (share * tokens // shares, (share + 1) * tokens // shares) if _sums(args) else (share, share + 1)
        for index in f.range(start, stop):
            backward(Token(args, index), share)
    f.write("ret void")
    return f


def _zero_sums(args: Arguments, chunk: Value) -> None:
    f = args.f
    for name in _sums(args):
        for head in f.range(0, args.get(f"{name}.shape", 1)):
            sums = Token(args, f.integer(0)).row(name, chunk, head)
            for start, lanes in f.blocks(args.operands[name].width, LANES):
                sums.store(start, f.constant(0, formats.float_kind(sums.dtype), lanes))
