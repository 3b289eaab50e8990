"""Each recipe's portable run, natively and on an emulated Intel Haswell. See `make portable`.

Each side also shows that a product's bits, which are its own, do not follow the number of cores.
"""

import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

NAMES = ["nmt_brnn", "transformer_lm", "elmo", "textcat", "ranker", "tagger"]
SHAPES = 200
FUNCTIONS = """
    sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p tanh sigmoid erf erfc erfinv
    sin cos tan asin acos atan sinh cosh lgamma
""".split()


def train_all(prefix, names):
    """In one process, since importing torch under emulation takes a minute."""
    from tiny_recipes import tiny

    from reprotrain.cli.compose import compose

    for name in names:
        settings = [f"run.dir={prefix}-{name}", "trainer.portable=true", "run.quiet=true"]
        sizes = ["model.width=32", "trainer.shards=2", "trainer.epochs=1"]
        compose([*tiny(name), *settings, *sizes]).trainer().fit()
    Path(f"{prefix}-functions").mkdir()
    Path(f"{prefix}-functions/result.json").write_text(json.dumps(function_digests()))


def function_digests():
    import torch

    from reprotrain.determinism.digests import digest

    torch.manual_seed(0)
    inputs = [
        torch.rand(50_000, dtype=t) * n for t in (torch.float32, torch.float64) for n in (1, 40)
    ]
    found = {
        name: digest([getattr(torch, name)(x).nan_to_num() for x in inputs]) for name in FUNCTIONS
    }
    found["pow"] = digest([x**power for x in inputs for power in (0.5, -0.5, 1.7)])
    return {"fingerprint": digest(found), **found}


def compare_cores():
    """With smaller pieces than a run's, as emulated products are slow."""
    from unittest import mock

    from cut_products import on_cores, operands_of

    from reprotrain.determinism import products

    differ, draw = 0, random.Random(0)
    with mock.patch.object(products, "_LARGE", 1 << 18):
        for _ in range(SHAPES):
            shape = draw.randint(256, 600), draw.randint(5, 150), draw.randint(1, 600)
            a, b = operands_of(shape, draw.choice(["nn", "nt", "tn", "tt"]))
            differ += len({on_cores(n, a.mm, b).numpy().tobytes() for n in (1, 2, 3, 8)}) > 1
    print(f"Of {SHAPES} products, {differ} have other bits on 1, 2, 3 and 8 cores.")
    return differ


def main():
    if not shutil.which("qemu-x86_64"):
        sys.exit("This needs qemu-x86_64: apt-get install qemu-user")
    script, differ = os.path.abspath(__file__), 0
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for side, launcher in (("native", []), ("haswell", ["qemu-x86_64", "-cpu", "Haswell"])):
            environment = os.environ | {"REPROTRAIN_CACHE": f"{scratch}/cache-{side}"}
            for job in ([side, *NAMES], ["cores"]):
                subprocess.run(
                    [*launcher, sys.executable, script, *job], check=True, env=environment
                )
        for name in [*NAMES, "functions"]:
            found = [
                json.loads(Path(f"{side}-{name}/result.json").read_text())
                for side in ("native", "haswell")
            ]
            same = found[0] == found[1]
            differ += not same
            print(
                f"{name:15}",
                *(result["fingerprint"] for result in found),
                "same" if same else "DIFFERENT",
            )
    return int(differ > 0)


if __name__ == "__main__":
    if sys.argv[1:] == ["cores"]:
        sys.exit(compare_cores())
    sys.exit(train_all(sys.argv[1], sys.argv[2:]) if sys.argv[1:] else main())
