"""What is said about text that is longer than `model.max_len`."""

from collections.abc import Sequence

from reprotrain import ReprotrainError
from reprotrain.log import log


def too_long(where: str, tokens: int, max_len: int, marks: int = 2) -> ReprotrainError:
    """`marks` are the special tokens around a text."""
    beside = " beside the start and end tokens" if marks else ""
    return ReprotrainError(
        f"{where} has {tokens:,} tokens, and model.max_len={max_len} leaves room for "
        f"{max_len - marks:,}{beside}. Raise model.max_len, or change data.overflow."
    )


def report_cut(
    where: str, texts: int, cut: int, total: int, max_len: int, can_window: bool = False
) -> None:
    if texts:
        share = cut / max(1, total)
        hint = " data.overflow=window would keep them all." if can_window and share > 0.01 else ""
        log.warning(
            f"{where}: truncated {texts:,} texts to model.max_len={max_len}, "
            f"which cuts {cut:,} of {total:,} tokens ({share:.1%}).{hint}"
        )


def check_inputs(sizes: Sequence[int], max_len: int, policy: str, marks: int = 2) -> None:
    """Refuse, or report, the inputs to a prediction that are too long."""
    cuts = [max(0, size - (max_len - marks)) for size in sizes]
    if policy == "error" and any(cuts):
        index = next(index for index, cut in enumerate(cuts) if cut)
        raise too_long(f"Line {index + 1} of the input", sizes[index], max_len, marks)
    report_cut("input", sum(map(bool, cuts)), sum(cuts), sum(sizes), max_len)
