"""Imports run one way, those inside functions too, and private names stay in their one file."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import ropekit

PACKAGE = Path(ropekit.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
# Each part imports only from those before it.
ORDER = "call backends plans torch_ops options scaling scale_inv_freq axes config rotation rope"
ORDER += " compat proof patching integrations cli"


def imports_of(name):
    package = name if MODULES[name].name == "__init__.py" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(MODULES[name].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = package.split(".")[: package.count(".") + 2 - node.level] if node.level else []
            source = ".".join([*parent, *filter(None, [node.module])])
            yield from (f"{source}.{a.name}" if f"{source}.{a.name}" in MODULES else source for a in node.names)


IMPORTS = {name: set(imports_of(name)) for name in MODULES}


def test_no_file_is_in_a_cycle():
    order = list(
        graphlib.TopologicalSorter({name: own & MODULES.keys() for name, own in IMPORTS.items()}).static_order()
    )
    assert order.index("ropekit.call.description") < order.index("ropekit.rope") < order.index("ropekit")


def test_each_part_imports_only_from_earlier_ones():
    def rank(name):
        return [*ORDER.split(), "__main__", ""].index([*name.split("."), ""][1])

    upward = [(name, other) for name in MODULES for other in IMPORTS[name] & MODULES.keys() if rank(other) > rank(name)]
    assert upward == []


def test_patching_imports_none_of_the_libraries_that_it_patches():
    libraries = {other.partition(".")[0] for name in MODULES if ".patching" in name for other in IMPORTS[name]}
    assert "torch" in libraries and libraries.isdisjoint({"transformers", "diffusers", "timm", "vllm", "peft"})


@pytest.mark.parametrize(
    "pattern", [r"\btorch(\.\w+)*\._[A-Za-z]", r"from torch[\w.]* import .*\b_[A-Za-z]", r"environ\._"]
)
def test_private_names_stay_in_one_file(pattern):
    assert {name for name, path in MODULES.items() if re.search(pattern, path.read_text())} <= {"ropekit.call.private"}


def test_the_plugin_keeps_vllms_private_names_in_one_file():
    public = {"vllm", "vllm.model_executor.custom_op", "vllm.model_executor.custom_op.CustomOp"}
    users = {name for name in MODULES for other in IMPORTS[name] - public if other.startswith("vllm")}
    users |= {name for name, path in MODULES.items() if re.search(r'"vllm[.:]|ops\.vllm\.', path.read_text())}
    assert {name for name in users if ".integrations" in name} == {"ropekit.integrations.vllm.private"}
