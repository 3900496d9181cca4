"""The wheel holds every file of the package, and the README's calls run from it, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from manual import PAGES, ROOT, as_it_runs_here, furnish, is_present, needs, python_blocks

pytestmark = pytest.mark.xdist_group("wheel")


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """Built from a copy, so that nothing that an earlier build left in the checkout can help."""
    pytest.importorskip("setuptools", minversion="77")
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    shutil.copytree(ROOT / "src" / "ropekit", source / "src" / "ropekit", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    return site


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def test_it_holds_every_file(unpacked):
    assert files_in(unpacked / "ropekit") == files_in(ROOT / "src" / "ropekit")
    assert "ropekit = ropekit.cli:main" in next(unpacked.glob("*.dist-info/entry_points.txt")).read_text()


def test_the_readme_and_the_command_run_from_it(unpacked, tmp_path):
    blocks = [block for block in python_blocks(PAGES["README.md"].read_text()) if all(map(is_present, needs(block)))]
    code = as_it_runs_here("".join(blocks))
    furnish(tmp_path, code)
    code += "import ropekit.cli; print('\\n', ropekit.__file__); ropekit.cli.main(['info', 'config.json', '--json'])"
    environment = os.environ | {"PYTHONPATH": str(unpacked), "HF_HUB_OFFLINE": "1"}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    _, found, report = output.rpartition(str(unpacked / "ropekit" / "__init__.py"))
    assert blocks and found and json.loads(report)["layers"][0]["head_dim"] == 128
