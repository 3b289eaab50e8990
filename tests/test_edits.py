import textwrap

import pytest
from reprotrain.program.edits import Edit, judge

BEFORE = """
def loss(self, model, batch):
    out = model(batch)
    hits = (out > 0).sum()
    self.log("hits", hits)
    return out.mean()
"""


def with_lines(*lines):
    added = textwrap.indent("\n".join(lines), "    ")
    return BEFORE.replace("    return", f"{added}\n    return")


@pytest.mark.parametrize(
    ("now", "edit"),
    [
        (with_lines("# a comment", "'text'", "pass"), Edit.NONE),
        (
            BEFORE.replace("batch):", "batch: list) -> float:").replace("out =", "out: T ="),
            Edit.NONE,
        ),
        (textwrap.indent(BEFORE, "    ").lstrip("\n"), Edit.NONE),
        (with_lines("print(f\"{out['a']}\", out.max().item())"), Edit.HARMLESS),
        (with_lines("logging.getLogger(__name__).info('%s', out)"), Edit.HARMLESS),
        (
            with_lines("if self.step % 10 == 0:", "    top = out.max()", "    print(top)"),
            Edit.HARMLESS,
        ),
        (with_lines("import sys", "print(out, file=sys.stderr)"), Edit.HARMLESS),
        (with_lines("for row in out:", "    print(row)"), Edit.HARMLESS),
        (with_lines("self.log('top', out.max())"), Edit.HARMLESS),
        (with_lines("print(sum(p.numel() for p in out))"), Edit.HARMLESS),
        (with_lines("low, high = out.min(), out.max()", "print(low)"), Edit.HARMLESS),
        (with_lines("n = 0", "for row in out:", "    n += row.sum()", "print(n)"), Edit.HARMLESS),
        (with_lines("alias = out", "alias += 1", "print(alias)"), Edit.REAL),
        (with_lines("low, out = out.min(), out.max()", "print(low)"), Edit.REAL),
        (with_lines("print(model(batch))"), Edit.DOUBTFUL),
        (with_lines("if torch.rand(()) > 0.5:", "    print(out)"), Edit.DOUBTFUL),
        (with_lines("out = out * 2", "print(out)"), Edit.REAL),
        (with_lines("print(out := out * 2)"), Edit.REAL),
        (with_lines("for out in out:", "    print(out)"), Edit.REAL),
        (with_lines("unused = model(batch)"), Edit.REAL),
        (with_lines("global seen", "seen = 1", "print(seen)"), Edit.REAL),
        (with_lines("if out.isnan():", "    print(out)", "    return 0"), Edit.REAL),
        (with_lines("logits.log_()"), Edit.REAL),
        (BEFORE.replace("out > 0", "out > 1"), Edit.REAL),
        (BEFORE.replace('self.log("hits", hits)', "print(hits)"), Edit.REAL),
        (BEFORE.replace("    self.log", "    if self.step:\n        self.log"), Edit.REAL),
    ],
)
def test_an_edit_is_judged_by_what_is_left_without_the_telling(now, edit):
    assert judge([BEFORE], [now]) is edit


def test_a_new_hook_that_only_prints_is_harmless_unless_it_hides_another():
    hook = "def on_epoch_end(self, model, metrics):\n    print(metrics)\n"
    assert judge([], [hook], may_be_empty=True) is Edit.HARMLESS
    assert judge([], [hook]) is Edit.REAL
    assert judge([], [f"{hook}    super().on_epoch_end(model, metrics)\n"]) is Edit.HARMLESS
