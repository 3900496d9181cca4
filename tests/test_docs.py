"""The README's and the manual's `python` blocks run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
CODE = {name: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S) for name, page in PAGES.items()}


@pytest.mark.parametrize("name", [name for name in PAGES if CODE[name]])
def test_the_code_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(CODE[name], 1):
        exec(compile(block, f"{name}, block {number}", "exec"), namespace)


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files(name):
    prose = re.sub(r"`+[^`]*`+", "", PAGES[name].read_text())
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (PAGES[name].parent / link).exists()] == []
