"""Tokens as rows of byte ids, as ELMo reads them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

BYTE_IDS = 262  # 0 for no token, then 256 bytes, then these five marks
_START, _END, _WORD_START, _WORD_END, _FILL = range(257, 262)
_WIDTH = 50  # the two marks around a word included

# A token's text, or one of two marks. These are JSON values that no text can equal.
Form = str | bool
START_FORM, END_FORM = True, False


def spelled(forms: Sequence[Form]) -> Tensor:
    """[len(forms), 50]"""
    rows = np.full((len(forms), _WIDTH), _FILL, np.int64)
    for row, form in zip(rows, forms, strict=True):
        if isinstance(form, bool):
            ids = [_START if form is START_FORM else _END]
        else:
            ids = [byte + 1 for byte in form.encode(errors="replace")[: _WIDTH - 2]]
        row[: len(ids) + 2] = [_WORD_START, *ids, _WORD_END]
    return torch.from_numpy(rows)
