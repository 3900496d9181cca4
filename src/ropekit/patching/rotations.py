"""Tell whether a call, or an expression, is a rotation that ropekit can stand in for."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import itertools
import re
from typing import Any, NamedTuple

from torch import nn

from . import recipes, stand_ins
from .probing import Unrecognised, attempt
from .scope import ROTATION_NAME, Function, Scope
from .stand_ins import Parameters, StandIn

_TABLE_NAME = re.compile(r"cos|sin|freqs_c\w*")
_ANGLES_NAME = re.compile(r"cos$|sin$|freqs$|inv_freq|position")
_AXIS_NAME = re.compile(r"(unsqueeze|seq|sequence|head)_axis|(unsqueeze|seq|sequence)_dim")
_AXES = (1, 2, 0, -2)
_earlier: dict[tuple[Any, str], Any] = {}  # by caller and name, the last function that was not a drop-in kernel


class Rotation(NamedTuple):
    name: str
    function: Any
    parameters: Parameters
    recipes: tuple[tuple[Any, recipes.Recipe], ...]  # by the values of the options

    def tensors(self) -> int:
        return self.recipes[0][1].tensors

    def is_exact(self) -> bool:
        return all(recipe.exact for _, recipe in self.recipes)

    def stand_in(self, exact_only: bool) -> StandIn:
        return stand_ins.for_rotation(*self, exact_only)


def looks_like_one(name: str, function: Any) -> bool:
    """By its name, or by its parameters' names. Nothing else is ever probed."""
    takes_tables = {"cos", "sin"} <= {*parameters_of(function).names} and not _builds_tables(function)
    return takes_tables or is_named_like_one(f"{name} {getattr(function, '__name__', '')}", function)


def is_named_like_one(name: str, function: Any) -> bool:
    return bool(ROTATION_NAME.search(name)) and not _builds_tables(function)


def _builds_tables(function: Any) -> bool:
    """As apply_interleaved_mrope(freqs) does."""
    return any(map(_ANGLES_NAME.match, parameters_of(function).names[:1]))


def parameters_of(function: Any) -> Parameters:
    """The kernels package wraps functions in modules, whose forward has their signature."""
    signature = attempt(inspect.signature, function.forward if isinstance(function, nn.Module) else function)
    found = [*signature.parameters.values()] if signature else []
    found = [each for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    needed = [i + 1 for i, each in enumerate(found) if each.default is each.empty or _TABLE_NAME.fullmatch(each.name)]
    return Parameters(tuple(each.name for each in found), tuple(each.default for each in found), max(needed, default=0))


def of_function(caller: Any, name: str, function: Any, given: dict[str, Any] | None = None) -> Rotation:
    """`given` holds each option that the caller passes, with its value or UNKNOWN. None if it could pass any."""
    if stand_ins.is_drop_in(function):
        function = _earlier.get((caller, name), function)
    _earlier[caller, name] = function
    names, defaults, count = parameters = parameters_of(function)
    if not 2 <= count <= 4 or not {*(given or ())} <= {*names[count:]}:
        raise Unrecognised(f"{name} takes other arguments than q, k, tables and options")
    choices = [_values(name, *option, given) for option in zip(names[count:], defaults[count:], strict=True)]
    found = {
        values: recipes.recognise(function, count, tuple(zip(names[count:], values, strict=True)))
        for values in itertools.product(*choices)
    }
    good = tuple((values, recipe) for values, recipe in found.items() if isinstance(recipe, recipes.Recipe))
    # Some of the axes that were tried may be meaningless. Both values of a flag must work.
    flags = [
        {tuple(value for value in values if isinstance(value, bool)) for values in of} for of in (found, dict(good))
    ]
    if flags[0] != flags[1]:
        reason = next(each for each in found.values() if isinstance(each, Exception))
        raise type(reason)(f"{name} {reason}")
    return Rotation(name, function, parameters, good)


def _values(function: str, name: str, default: Any, given: dict[str, Any] | None) -> tuple[Any, ...]:
    """Those of an option that need a recipe."""
    value = default if given is None else given.get(name, default)
    is_plain = value is None or isinstance(value, (int, float, str))
    if _AXIS_NAME.fullmatch(name) and (given is None or not is_plain):
        return _AXES
    if not is_plain and not isinstance(default, bool):
        raise Unrecognised(f"{function} takes {name}, which only the running model knows")
    return (value,) if is_plain else (False, True)


def of_call(scope: Scope, call: ast.Call, name: str, function: Any) -> tuple[Rotation, tuple[ast.expr, ...]]:
    """The rotation, and the expressions for its q and k."""
    names, _, count = parameters_of(function)
    plain = [*itertools.takewhile(lambda argument: not isinstance(argument, ast.Starred), call.args)]
    nodes = dict(zip(names, plain, strict=False)) | {keyword.arg: keyword.value for keyword in call.keywords}
    given: Any = {key: scope.value(node) for key, node in nodes.items() if key not in (*names[:count], None)}
    is_open = None in nodes or len(call.args) > len(plain) + 1
    rotation = of_function(scope.function.function, name, function, None if is_open and not given else given)
    return rotation, tuple(nodes[key] for key in names[: rotation.tensors()] if key in nodes)


def of_expression(function: Function, node: ast.BinOp) -> tuple[Rotation, tuple[ast.expr, ...]] | None:
    """For `x * cos + rotate_half(x) * sin`: the rotation, and the expressions for x, cos and sin."""
    for made, operands in _readings(function, node):
        with contextlib.suppress(Unrecognised):
            return of_function(function, f"`{ast.unparse(node)}`", made, {}), operands
    return None


@functools.cache
def _readings(function: Function, node: ast.BinOp) -> list[tuple[Any, tuple[ast.expr, ...]]]:
    """Each way to read a sum of two products as a function of one variable and two other factors."""
    products: Any = node.left, node.right
    if not all(isinstance(each, ast.BinOp) and isinstance(each.op, ast.Mult) for each in products):
        return []
    if not isinstance(node.op, (ast.Add, ast.Sub)) or not re.search("cos|rot", ast.unparse(node)):
        return []
    local = {*function.bindings, *function.function.__code__.co_freevars}
    found: list[Any] = []
    factors = [[(each.left, each.right), (each.right, each.left)] for each in products]
    for (a, first), (b, second) in itertools.product(*factors):
        uses = [[each for each in function.within(factor) if getattr(each, "id", None) in local] for factor in (a, b)]
        if all(uses) and len({use.id for use in uses[0] + uses[1]}) == 1:
            body = ast.BinOp(_times(products[0], a, "_first"), node.op, _times(products[1], b, "_second"))
            tree: Any = ast.parse(f"def rotation({uses[0][0].id}, _first, _second): return {ast.unparse(body)}").body[0]
            if made := function.made_from(ast.increment_lineno(tree, node.lineno - 1)):
                found.append((made, (uses[0][0], first, second)))
    return found


def _times(product: ast.BinOp, factor: ast.expr, table: str) -> ast.BinOp:
    """The product with a name for its other factor. Their order decides the result's strides."""
    left, right = (each if each is factor else ast.Name(table) for each in (product.left, product.right))
    return ast.BinOp(left, product.op, right)
