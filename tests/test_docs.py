"""The manual's code runs and prints what it says, and its links lead somewhere."""

import doctest
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from processes import Child, cli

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


def run_script(*arguments):
    sys.argv[:] = arguments
    runpy.run_path(arguments[0], run_name="__main__")


@pytest.mark.parametrize("page", sorted((ROOT / "docs/how-to").iterdir()), ids=lambda p: p.stem)
def test_a_how_to_page_does_what_it_says(page):
    text = page.read_text()
    shutil.copytree(ROOT / "examples", "examples")
    if "distilbert/" in text:  # a small model stands in, under that name
        from tiny_models import save_model

        save_model("distilbert/distilbert-base-uncased", "bert")
    for code, name in re.findall(r"```python\n(# (\S+)\n.*?)```", text, re.S):
        Path(name).write_text(code)
    lines = "".join(re.findall(r"```sh\n(.*?)```", text, re.S)).splitlines()
    assert any("prints: " in line for line in lines)
    for line in lines:
        words = shlex.split(line, comments=True)
        if words[0] != "python":
            subprocess.run(words, check=True)
            continue
        done = cli(*words[3:]) if words[1] == "-m" else Child(run_script, *words[1:]).wait()
        code = re.search(r"# exits (\d)", line)
        assert done.code == (int(code[1]) if code else 0), f"{line}\n{done.err}"
        assert line.partition("prints: ")[2] in done.out + done.err, f"{line}\n{done.out}"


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
