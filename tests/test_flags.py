"""Torch's process-wide flags: ours while we compute, and the caller's afterwards."""

import os
from unittest import mock

import pytest
import torch
from processes import Child
from toys import Toy

from reprotrain.determinism.flags import fix_cublas_workspace

backends = torch.backends


def old_flags():
    matmul = backends.cuda.matmul
    return torch.get_float32_matmul_precision(), matmul.allow_tf32, backends.cudnn.allow_tf32


def new_flags():
    owners = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
    return [owner.fp32_precision for owner in owners]


def set_nothing():
    pass


def set_an_old_flag():
    backends.cuda.matmul.allow_tf32 = True


def set_the_matmul_precision():
    torch.set_float32_matmul_precision("medium")


def set_only_new_flags():
    backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision = "tf32", "ieee"


class ReadsTheFlags(Toy):
    def loss(self, model, batch):
        tf32 = self.config.trainer.tf32
        assert old_flags() == ("high" if tf32 else "highest", tf32, tf32)
        assert new_flags() == ["tf32" if tf32 else "ieee"] * 3 + ["ieee"]
        assert backends.cuda.matmul.allow_bf16_reduced_precision_reduction
        return super().loss(model, batch)


def train_after(prepare, tf32):
    prepare()
    backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    readers = [new_flags] if prepare is set_only_new_flags else [new_flags, old_flags]
    before = [read() for read in readers]
    ReadsTheFlags(tf32=tf32, max_steps=1).fit()
    assert [read() for read in readers] == before
    assert not backends.cuda.matmul.allow_bf16_reduced_precision_reduction


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize(
    "prepare", [set_nothing, set_an_old_flag, set_the_matmul_precision, set_only_new_flags]
)
def test_both_sets_of_tf32_flags_are_ours_and_are_given_back(prepare, tf32):
    Child(train_after, prepare, tf32).ok()


class WithoutCudnn(Toy):
    def loss(self, model, batch):
        with backends.cudnn.flags(enabled=False):  # as a CTC loss does
            return super().loss(model, batch)


def test_a_loss_may_set_cudnns_flags_for_a_while():
    Child(lambda: WithoutCudnn(max_steps=2).fit()).ok()


def test_an_operation_that_is_not_deterministic_is_refused_with_the_usual_rewrites():
    class Putting(Toy):
        def loss(self, model, batch):
            torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))
            return super().loss(model, batch)

    with pytest.raises(RuntimeError, match="put_") as caught:
        Putting().fit()
    assert sum("usual rewrites" in note for note in caught.value.__notes__) == 1


def test_a_flag_that_build_model_sets_lasts_through_fit_and_no_longer():
    class Setting(Toy):
        def build_model(self):
            torch.use_deterministic_algorithms(True, warn_only=True)
            return super().build_model()

        def loss(self, model, batch):
            assert torch.is_deterministic_algorithms_warn_only_enabled()
            return super().loss(model, batch)

    assert Setting(max_steps=2).fit()["step"] == 2
    assert not torch.is_deterministic_algorithms_warn_only_enabled()


def test_a_gpu_that_was_used_before_its_workspace_was_fixed_is_recorded_and_explained():
    class Early(Toy):
        def loss(self, model, batch):
            raise RuntimeError("you must set an environment variable: CUBLAS_WORKSPACE_CONFIG")

    def late():
        os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)
        used = {"is_initialized": lambda: True, "device_count": lambda: 1}
        with mock.patch.multiple("torch.cuda", memory_allocated=lambda _: 512, **used):
            assert "the GPU was used before" in fix_cublas_workspace()
        Early().fit()

    assert "create the trainer first" in Child(late).wait().err
