"""The manual's code runs and prints what it says, and its links lead somewhere."""

import doctest
import re
import runpy
from pathlib import Path

from processes import Child

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_architectures_failures_and_cures_print_what_it_shows():
    outcome = doctest.testfile(str(ROOT / "docs/architecture.md"), module_relative=False)
    assert outcome.failed == 0 and outcome.attempted > 30


def test_the_tutorials_code_runs():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)
    Path("tutorial.py").write_text("\n".join(blocks[1:]))
    lines = Child(lambda: runpy.run_path("tutorial.py", run_name="__main__")).ok().out.splitlines()
    index, accuracy, *_ = lines[4].split()
    assert index == "5" and float(accuracy) >= 0.9 and "accuracy" in lines[5]
    assert "assert_reproducible(" in blocks[-1]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text()):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append((page.name, link))
    assert broken == []
