"""Every Python block of the README and the manual runs, and every link leads to a file and a heading.

A page's blocks share their variables. They run in a folder with `config.json`, `hub/` and, under its own name, a tiny
stand-in for each published model that they load. Without a GPU, "cuda" becomes "cpu".
"""

import ast
import re

import pytest
import torch
from manual import GPU, PAGES, anchors, as_it_runs_here, broken_links, furnish, is_present, needs, python_blocks
from small_checkpoints import SAVERS

CODE = {name: python_blocks(page.read_text()) for name, page in PAGES.items()}


@pytest.mark.parametrize("name", [name for name in PAGES if CODE[name]])
def test_the_code_runs(name, tmp_path, monkeypatch):
    blocks = [block for block in CODE[name] if GPU or "gpu" not in needs(block)]
    monkeypatch.chdir(tmp_path)
    furnish(tmp_path, "".join(blocks))
    namespace = {"__name__": "__main__"}
    try:
        for block in blocks:
            if missing := [need for need in needs(block) if not is_present(need)]:
                pytest.skip(f"the rest of {name} needs {', '.join(missing)}")
            exec(compile(as_it_runs_here(block), PAGES[name], "exec"), namespace)
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


@pytest.mark.parametrize("name", PAGES)
def test_every_block_parses_and_loads_no_model_but_the_stand_ins(name):
    for block in CODE[name]:
        ast.parse(block, name)
        assert set(re.findall(r'(?:from_pretrained\(|model=)"([\w.-]+/[\w.-]+)"', block)) <= SAVERS.keys()


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files_and_headings(name):
    assert broken_links(PAGES[name]) == []


def test_a_dead_anchor_is_noticed(tmp_path):
    (tmp_path / "a.md").write_text("# `Rope`: a [name](b.md)\n```sh\n# comment\n```\n## Twice\n## Twice\n")
    (tmp_path / "b.md").write_text("# Here\n[a](a.md#twice-1) [b](a.md#comment) [c](#here) [d](c.md)\n\n[e]: #gone\n")
    assert anchors((tmp_path / "a.md").read_text()) == {"rope-a-name", "twice", "twice-1"}
    assert broken_links(tmp_path / "b.md") == ["a.md#comment", "c.md", "#gone"]


def test_indented_blocks_are_found_under_any_name_of_python():
    text = "- item\n\n  ```py\n  a = 1\n  ```\n\n```text\nb\n```\n\n```python\nc = 2\n```\n"
    assert [block.lstrip("\n") for block in python_blocks(text)] == ["a = 1\n", "c = 2\n"]
