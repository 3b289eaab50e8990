"""The same runs on other kernels, threads, versions of torch and processors. See `make universal`.

python tests/universal_everywhere.py PYTHON_WITH_TORCH_2.9 ARM_PYTHON
"""

import contextlib
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from processes import Child
from toys import fit_until
from universal_programs import HERE, PROGRAMS, STORED, bits_of, bits_of_operations, trainer_for

from reprotrain.tables import format_table

TWIN = "tutorial"


def report(label, threads):
    """In one process, since importing torch under emulation takes a minute."""
    torch.set_num_threads(threads := int(threads))
    found = {
        "machine": [platform.machine(), torch.__version__, torch.backends.cpu.get_cpu_capability()],
        "runs": {name: bits_of(name, f"{label}/{name}", threads=threads) for name in PROGRAMS},
        "operations": bits_of_operations(),
        "native": bits_of(TWIN, f"{label}/native", arithmetic="native", threads=threads),
    }
    if label == "arm":
        found["moved"] = {name: bits_of(name, f"killed/{name}") for name in PROGRAMS}
    Path(f"{label}.json").write_text(json.dumps(found))


def main(floor, arm):
    settings = {
        "arm": (os.path.abspath(arm), 1, "default"),
        "avx2": (sys.executable, 1, "avx2"),
        "default-kernels": (sys.executable, 1, "default"),
        "two-threads": (sys.executable, 2, "avx2"),
        "oldest-torch": (os.path.abspath(floor), 1, "avx2"),
    }
    stored, found = json.loads(STORED.read_text()), {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for name in PROGRAMS:
            child = Child(lambda name: fit_until(trainer_for(name, f"killed/{name}"), 5), name)
            assert child.wait().code == -signal.SIGKILL, child.err
        for label, (python, threads, kernels) in settings.items():
            environment = os.environ | {
                "PYTHONPATH": str(HERE.parent),
                "REPROTRAIN_CACHE": f"{scratch}/cache-{label}",
                "ATEN_CPU_CAPABILITY": kernels,
                "OMP_WAIT_POLICY": "passive",  # or two threads crawl on a busy machine
            }
            command = [python, HERE / "universal_everywhere.py", "report", label, str(threads)]
            subprocess.run(command, check=True, env=environment)
            found[label] = json.loads(Path(f"{label}.json").read_text())

    runs = {label: each["runs"] for label, each in found.items()}
    runs |= {"killed here, finished on arm": found["arm"]["moved"], "stored": stored["runs"]}
    rows = [[label, *(bits[name].split()[0] for name in PROGRAMS)] for label, bits in runs.items()]
    print(format_table([["", *PROGRAMS], *rows]), end="\n\n")
    rows = [[label, *each["machine"], each["native"].split()[0]] for label, each in found.items()]
    print(format_table([["", "machine", "torch", "kernels", f"{TWIN}, native"], *rows]))
    results = {**runs, **{f"{k}, operations": each["operations"] for k, each in found.items()}}
    wanted = stored["runs"] | stored["operations"]
    faults = [f"{k}: {n}" for k, bits in results.items() for n in bits if bits[n] != wanted[n]]
    if len({each["native"] for each in found.values()}) == 1:
        faults.append("the native twin is the same everywhere, so this has shown nothing")
    print(*(f"DIFFERENT {fault}" for fault in faults), sep="\n")
    if not faults:
        print(
            f"All are the same, as are their journals and {len(stored['operations'])} operations."
        )
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(report(*sys.argv[2:]) if sys.argv[1] == "report" else main(*sys.argv[1:]))
