"""The README and the pages of docs/, taken apart."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]}
FENCED = re.compile(r"^(?P<indent> *)```(?P<language>\S*).*\n(?P<code>(?:.*\n)*?) *```$", re.M)


def python_blocks(text):
    """The code of each, after as many empty lines as make a traceback's line numbers the page's."""
    return [
        "\n" * text.count("\n", 0, block.start("code")) + re.sub(f"(?m)^{block['indent']}", "", block["code"])
        for block in FENCED.finditer(text)
        if block["language"].lower() in ("python", "python3", "py")
    ]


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
