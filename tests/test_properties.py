import collections
import csv
import gzip
import io
import json
import math
from pathlib import Path

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from reprotrain.recipes.text.config import TableConfig
from reprotrain.recipes.text.fields import Field
from reprotrain.recipes.text.tables import read_table

from reprotrain import order
from reprotrain.data.loader import shard_of
from reprotrain.determinism.keys import seeds
from reprotrain.lines import read_lines
from reprotrain.state.shard_merge import same
from reprotrain.storage.encoding import decode, encode

KEYS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.text(max_size=4)
    | st.sampled_from(["$tensor", (1, "a")])
)
TENSORS = st.builds(
    lambda values, dtype: torch.tensor(values).to(dtype),
    st.lists(st.integers(-9, 9), max_size=4),
    st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool]),
)
LEAVES = (
    KEYS
    | st.floats()
    | st.binary(max_size=4)
    | TENSORS
    | st.builds(np.array, st.lists(st.floats(), max_size=3))
)
STATES = st.recursive(
    LEAVES | st.sets(KEYS, max_size=3) | st.builds(collections.Counter, st.lists(KEYS, max_size=3)),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(KEYS, inner, max_size=3)
    ),
    max_leaves=10,
)


@given(STATES)
def test_state_comes_back_with_its_types(state):
    tensors = {}
    text = json.dumps(encode(state, "state", tensors), allow_nan=False)
    assert same(decode(json.loads(text), tensors), state)


def test_that_comparison_tells_types_apart():
    assert not same({1: (2,)}, {"1": (2,)}) and not same((2,), [2]) and same(math.nan, math.nan)


@given(
    st.lists(st.integers(1, 50), max_size=300),
    st.integers(1, 9),
    st.integers(1, 200),
    st.integers(),
)
def test_every_order_holds_each_example_once_within_its_bounds(lengths, size, tokens, seed):
    buckets = list(order.bucketed(lengths, seed, 1, batch_size=size, max_tokens=tokens))
    for batches in (buckets, order.shuffled(len(lengths), size, seed, 1)):
        assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
        assert all(0 < len(batch) <= size for batch in batches)
    assert all(len(b) == 1 or len(b) * max(lengths[i] for i in b) <= tokens for b in buckets)


def test_the_order_is_a_fixed_function_of_seed_and_epoch():
    orders = [order.shuffled(8, 8, seed, epoch)[0] for seed, epoch in ((0, 1), (0, 2), (1, 1))]
    assert orders[0] == [1, 2, 3, 0, 5, 6, 7, 4] and len({tuple(batch) for batch in orders}) == 3


@given(st.integers(0, 40), st.integers(1, 9))
def test_shards_cover_the_batch_evenly(size, shards):
    pieces = [shard_of(range(size), shards, number) for number in range(shards)]
    assert [index for piece in pieces for index in piece] == list(range(size))
    assert max(map(len, pieces)) - min(map(len, pieces)) <= 1


def test_no_two_steps_share_a_seed():
    assert len({seeds(0, "compute", step)[2] for step in range(200_000)}) == 200_000


WORDS = st.text(st.sampled_from("ab é,;\"'\u2028\x85<|\\"), min_size=1, max_size=12).map(
    lambda t: f"w{t}w"
)
SAVINGS = st.tuples(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
)


def save(name, text, encoding, zipped):
    Path(name).write_bytes(
        gzip.compress(text.encode(encoding)) if zipped else text.encode(encoding)
    )
    return Path(name)


@given(st.lists(WORDS | st.just(""), max_size=6), SAVINGS)
def test_lines_come_back_however_they_were_saved(lines, saving):
    encoding, end, zipped = saving
    assert (
        list(read_lines(save("a.txt", "".join(line + end for line in lines), encoding, zipped)))
        == lines
    )


@given(
    st.lists(st.tuples(WORDS | st.just("two\nlines"), WORDS), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    SAVINGS,
)
def test_a_table_comes_back_however_it_was_saved(rows, delimiter, saving):
    encoding, end, zipped = saving
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator=end).writerows(
        [("Text", "Label"), *rows]
    )
    fields = [Field("text", None, ("text",)), Field("label", None, ("label",), True)]
    found = read_table(save("a.csv", text.getvalue(), encoding, zipped), fields, TableConfig())
    assert [tuple(values) for _, values in found] == rows
