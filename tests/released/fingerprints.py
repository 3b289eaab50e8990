"""Record what this tree computes for each program, with the numbers of its arithmetic.

    python tests/released/fingerprints.py

writes `fingerprints.json`. It refuses a changed result unless a number concerned was raised: the
library's or, for a recipe's program, that recipe's.
"""

import hashlib
import importlib
import json
import re
import sys
import tempfile
from pathlib import Path

import record

FILE = record.HERE / "fingerprints.json"
COMMAND = "python tests/released/fingerprints.py"
# The steps of CHANGELOG.md. programs.py cannot have them: stored runs hold a copy of it.
UPGRADES = {"pretrained_textcat": ["data.overflow=truncate"]}


def numbers_of(name):
    """The numbers that a program's result depends on, by the module that has each."""
    import programs  # not before `main` has chosen the tree

    modules = ["reprotrain.determinism.arithmetic"]
    if recipe := re.search(r"\+recipe=(\w+)", programs.RECIPES.get(name, "")):
        modules.append(f"reprotrain.recipes.{recipe[1]}")
    return {module: importlib.import_module(module).ARITHMETIC for module in modules}


def entry_of(name, run):
    return {
        "fingerprint": json.loads((run / "result.json").read_text())["fingerprint"],
        "journal": hashlib.sha256((run / "journal.jsonl").read_bytes()).hexdigest()[:16],
        "arithmetic": numbers_of(name),
    }


def refusal(name, stored, now):
    """Why a program's new entry may not replace its stored one. None if it may."""
    before, after = stored["arithmetic"], now["arithmetic"]
    if fallen := [module for module in after if after[module] < before.get(module, 0)]:
        return f"{name}: ARITHMETIC has fallen in {' and '.join(fallen)}. It may only rise."
    changed = [key for key in ("fingerprint", "journal") if stored[key] != now[key]]
    if changed and all(after[module] == before.get(module) for module in after):
        return (
            f"{name} has another {' and '.join(changed)}. If that is meant, raise ARITHMETIC in "
            f"{' or '.join(after)}, and record again: {COMMAND}"
        )
    return None


def save(entries, file=FILE):
    stored = json.loads(file.read_text()) if file.exists() else {}
    refusals = (refusal(name, stored[name], entries[name]) for name in entries if name in stored)
    if text := "\n".join(filter(None, refusals)):
        sys.exit(f"{text}\nNothing was recorded.")
    lines = (f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary).resolve()
        record.import_from(record.HERE.parents[1], scratch)
        import programs

        runs = {n: record.train(scratch / n, n, *UPGRADES.get(n, [])) for n in programs.NAMES}
        save({name: entry_of(name, run) for name, run in runs.items()})


if __name__ == "__main__":
    main()
