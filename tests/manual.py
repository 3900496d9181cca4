"""The README and the pages of docs/, taken apart, and what their code needs in order to run."""

import importlib.util
import json
import re
from pathlib import Path

import torch
from small_checkpoints import QWEN3, SAVERS

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]}
FENCED = re.compile(r"^(?P<indent> *)```(?P<language>\S*).*\n(?P<code>(?:.*\n)*?) *```$", re.M)
GPU = torch.cuda.is_available()
OPTIONAL = "accelerate diffusers kernels onnx onnxruntime peft sentence_transformers timm torchao transformers"


def python_blocks(text):
    """The code of each, after as many empty lines as make a traceback's line numbers the page's."""
    return [
        "\n" * text.count("\n", 0, block.start("code")) + re.sub(f"(?m)^{block['indent']}", "", block["code"])
        for block in FENCED.finditer(text)
        if block["language"].lower() in ("python", "python3", "py")
    ]


def imports(block):
    return set(re.findall(r"^ *(?:import|from) (\w+)", block, re.M))


def needs(block):
    """What a machine may lack: "gpu" or an optional package."""
    needs_gpu = re.search(r"torch\.cuda\.(?!is_available)", block)
    return imports(block) & set(OPTIONAL.split()) | ({"gpu"} if needs_gpu else set())


def is_present(need):
    return GPU if need == "gpu" else importlib.util.find_spec(need) is not None


def as_it_runs_here(code):
    return code if GPU else code.replace('"cuda"', '"cpu"')


def furnish(folder, code):
    (folder / "config.json").write_text(json.dumps(QWEN3))
    (folder / "hub").symlink_to(ROOT / "hub")
    for name, save in SAVERS.items():
        if name in code:
            save(folder / name)


def anchors(text):
    """As GitHub makes them from headings."""
    found = []
    for heading in re.findall(r"^#+ +(.*)", FENCED.sub("", text), re.M):
        words = re.sub(r"\]\(.*?\)", "", heading).strip().lower()
        found.append(re.sub(r"[^\w -]", "", words).replace(" ", "-"))
    return {f"{name}-{found[:i].count(name)}" if name in found[:i] else name for i, name in enumerate(found)}


def broken_links(page):
    """Its links to a file or a heading that does not exist."""
    prose = re.sub(r"`+[^`]*`+", "", FENCED.sub("", page.read_text()))
    links = re.findall(r"\]\(([^)\s]+)", prose) + re.findall(r"^\[.*\]: +(\S+)", prose, re.M)

    def resolves(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target.read_text()))

    return [link for link in links if not re.match("https?:", link) and not resolves(link)]
