import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# The files of `make quick`. The others start many processes, or import large libraries.
QUICK = """
accounting architecture downloads epochs formats frozen inventory layers listing long_runs
losses migrations opening properties ranker ranker_files resuming scripts tagger
universal_operations
""".split()

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # tests run side by side, and fork


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["REPROTRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", DO_NOT_TRACK="true")
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        os.environ[name] = os.environ["REPROTRAIN_CACHE"]
    os.environ.pop("REPROTRAIN_DATA", None)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.stem.removeprefix("test_") not in QUICK:
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
