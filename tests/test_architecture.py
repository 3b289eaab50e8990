"""Rules on the source itself, besides those that `lint-imports` holds."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from processes import Child
from torch import nn

import reprotrain
from reprotrain import torch_private

ROOT = Path(__file__).parents[1]
PUBLIC = {
    "reprotrain": {*reprotrain.__all__, "order"},
    "reprotrain.config": {
        f"{name}Config"
        for name in ("", "Trainer", "Optimizer", "Schedule", "Validation", "Run", "Checkpoint")
    },
    "reprotrain.errors": {"suggestion"},
    "reprotrain.findings": {"Findings", "Mistake", "Confusion", "class_metrics", "class_table"},
    "reprotrain.kernels": {"product"},
    "reprotrain.lines": {"read_lines", "read_batches", "MAX_RECORD", "too_long", "check_packing"},
    "reprotrain.log": {"log", "warn_once", "gathering_warnings"},
    "reprotrain.pipes": {"is_open_pipe"},
    "reprotrain.settings": {"Count", "Positive", "NonNegative", "Fraction", "Bounds", "Location"},
    "reprotrain.tables": {"format_table"},
}


def nodes_in(*folders):
    for folder in folders:
        for path in sorted((ROOT / folder).rglob("*.py")):
            yield from ((path, node) for node in ast.walk(ast.parse(path.read_text())))


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_recipes_and_examples_use_only_documented_names():
    used = set()
    for _, node in nodes_in("recipes", "examples"):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("reprotrain"):
            used |= {(node.module, alias.name) for alias in node.names}
        elif isinstance(node, ast.Import):
            used |= {(alias.name, "*") for alias in node.names if "reprotrain" in alias.name}
        elif isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_reprotrain")
    assert {(module, name) for module, name in used if name not in PUBLIC.get(module, ())} == set()
    reference = (ROOT / "docs/api.md").read_text()
    assert {n for _, n in used if n not in reference and not n.endswith("Config")} == set()


NOT_FOREIGN = "self", "cls", "super()", "os", "sys", "Recorder"


def foreign_private_names(node):
    """Private names of other objects than `self`, and private modules, less namedtuple's."""
    if isinstance(node, ast.ImportFrom) and not node.level:
        names = [*node.module.split("."), *(alias.name for alias in node.names)]
    elif isinstance(node, ast.Import):
        names = [part for alias in node.names for part in alias.name.split(".")]
    elif isinstance(node, ast.Attribute) and ast.unparse(node.value) not in NOT_FOREIGN:
        names = [node.attr]
    else:
        return []
    harmless = ("_make", "_asdict", "_fields", "_replace", "_reprotrain_scope")
    return [name for name in names if is_private(name) and name not in harmless]


def test_torchs_private_names_are_in_one_module():
    nodes = nodes_in("reprotrain", "universal", "recipes", "examples")
    found = [(path.name, node) for path, node in nodes if foreign_private_names(node)]
    # Hydra's plugins can only be started through two classes that it does not export.
    others = [
        (name, getattr(node, "module", None) or ast.unparse(node))
        for name, node in found
        if name != "torch_private.py"
    ]
    assert others == [
        ("hydra_runner.py", "hydra._internal.config_loader_impl"),
        ("hydra_runner.py", "hydra._internal.hydra"),
    ]


def test_each_of_those_names_still_does_its_job():
    tensors = [torch.tensor([3.0, 4.0]), torch.ones(1)]
    torch_private.multiply_all(tensors, 2)
    assert [norm.item() for norm in torch_private.norms(tensors)] == [10, 2]

    order = torch_private.attention_order()
    torch_private.set_attention_order(order[::-1])
    assert torch_private.attention_order() == order[::-1]
    torch_private.set_attention_order(order)

    assert torch_private.times_written(torch.ones(1).add_(1)) == 1

    norm = nn.BatchNorm1d(2, track_running_stats=False)
    assert torch_private.buffer_table(norm)["running_mean"] is None
    assert torch_private.parameter_table(norm)["weight"] is norm.weight
    assert vars(norm).keys() >= {*torch_private.MODULE_TABLES}
    assert getattr(torch.compile(norm), torch_private.COMPILED_CHILD) is norm
    assert importlib.import_module(torch_private.COMPILER_MODULE)

    seen, doubled = [], norm.weight * 2
    node = torch_private.newest_autograd_node()
    doubled.grad_fn.register_hook(lambda *_: seen.append(torch_private.running_autograd_node()))
    doubled.sum().backward()
    assert seen == [node] and torch_private.running_autograd_node() is None

    indices, values = torch_private.sparse_parts(torch.tensor([0, 3.0]).to_sparse())
    assert (indices.tolist(), values.tolist()) == ([[1]], [3])
    assert torch_private.softmax_or_zeros(torch.tensor([-torch.inf])).tolist() == [0]
    assert torch_private.out_arguments(torch.ops.aten.max.dim_max) == ["max", "max_values"]
    assert torch_private.composite_of(torch.ops.aten.mm.default) is None
    with torch_private.composites_replaced({"square": torch.neg}):
        assert torch_private.composite_of(torch.ops.aten.square.default)(values) == -3
    with torch_private.dispatching_to(lambda operation, args, _: operation(*args) + 1):
        found = values.square()
    assert (found, values.square()) == (10, 9)

    assert torch_private.has_avx2() == ("AVX" in torch.backends.cpu.get_cpu_capability())
    assert (torch_private.mkl_mode() is not None) == torch.backends.mkl.is_available()
    a, b = torch.randn(3, 4), torch.randn(5, 4)
    torch.testing.assert_close(torch_private.onednn_linear(a, b), a @ b.T)
    with pytest.raises(RuntimeError) as caught:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert torch_private.is_out_of_memory(caught.value)


def test_a_hollow_tensor_hands_on_each_operation_until_it_gets_values():
    def check():
        weight, values, seen = nn.Parameter(torch.ones(2)), torch.tensor([3.0, 4.0]), []

        def fill(operation, *args, **kwargs):
            seen.append((str(operation), torch_private.writes(operation)))
            torch_private.set_data(weight, values)
            return operation(*args, **kwargs)

        torch_private.dispatch_hollow_to(fill)
        torch_private.set_data(weight, torch_private.hollow(torch.Tensor, weight.shape, values))
        assert torch_private.is_hollow(weight) and torch_private.users_of(values) == 1
        with pytest.raises(RuntimeError, match="data pointer"):
            weight.data_ptr()
        total = weight.sum()
        assert total == 7 and torch_private.is_newest_output(total)
        assert seen == [("aten.sum.default", False)]
        assert not torch_private.is_hollow(weight) and torch_private.users_of(values) == 2

    Child(check).ok()  # since the function stays registered


@pytest.mark.filterwarnings("error")
def test_a_schedule_does_not_warn_after_a_step_that_is_marked():
    optimizer = torch.optim.SGD([torch.ones(1)], 1.0)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    torch_private.mark_stepped(optimizer)
    schedule.step()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.1)


def python(code):
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT, env={}
    )
    assert done.returncode == 0, done.stderr
    return done


def test_importing_changes_nothing_for_the_rest_of_the_program():
    python("""
import csv, importlib, logging, os, pkgutil, random, signal, sys, threading, torch, tqdm

def settings():
    return [
        list(sys.meta_path), list(sys.path), dict(os.environ), tqdm.tqdm.monitor_interval,
        list(logging.root.handlers), logging.root.level, signal.getsignal(signal.SIGTERM),
        csv.field_size_limit(), random.getstate(), torch.get_rng_state().tolist(),
        torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(),
        threading.active_count(), sys.excepthook,
    ]

import hydra  # which has a finder of its own
before = settings()
import reprotrain
names = [module.name for module in pkgutil.walk_packages(reprotrain.__path__, "reprotrain.")]
for name in [*names, "reprotrain.recipes.textcat.trainer", "reprotrain.recipes.ranker.trainer"]:
    importlib.import_module(name)
assert settings() == before
""")


@pytest.mark.parametrize(
    ("setup", "printed", "filed"),
    [
        ("", "warning: a\\x1b\n", ""),
        ("logging.basicConfig(format='app %(message)s')", "app a\\x1b\n", ""),
        ("logging.basicConfig(format='%(message)s', stream=file)", "warning: a\\x1b\n", "a\\x1b\n"),
    ],
    ids=["no logging", "to stderr", "to a file"],
)
def test_an_applications_logging_hears_us_and_a_line_is_printed_once(setup, printed, filed):
    done = python(
        f"import io, logging; file = io.StringIO(); {setup}\n"
        "from reprotrain.log import log; log.warning('a\\x1b'); print(file.getvalue(), end='')"
    )
    assert (done.stderr, done.stdout) == (printed, filed)
