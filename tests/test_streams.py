"""Training data that is an iterable: of our own, of `datasets`, and of `torchdata`."""

import functools
import itertools
import json
import random
import resource
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from processes import Child
from torch.utils.data import DataLoader, IterableDataset
from toys import Toy, fit_until, journal_of, outcome, rank, result_of

import reprotrain
from reprotrain import Lanes, ReprotrainError, order
from reprotrain.data import stream_place


def example(number):
    x = torch.tensor([number % 7, number % 5, number % 3, number % 2]) / 4
    return x, x.sum(0, keepdim=True), number


class Counter(IterableDataset):
    """Its place is one number. Each example that it makes is noted in a file."""

    def __init__(self, stop=10**12, start=0, stride=1):
        self.next, self.stop, self.stride = start, stop, stride

    def __iter__(self):
        while self.next < self.stop:
            self.next += self.stride
            with open("made", "a") as made:
                made.write(".")
            yield example(self.next - self.stride)

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Forgetful(Counter):
    """Its state lacks its shuffle buffer."""

    def __iter__(self):
        held, generator = [], random.Random(0)
        for each in super().__iter__():
            held.append(each)
            if len(held) > 20:
                yield held.pop(generator.randrange(20))


class Streaming(Toy):
    def __init__(self, make, run_dir="run", **settings):
        super().__init__(run_dir, **settings)
        self.make = make

    def train_data(self):
        return self.make(self)


def streaming(make, **usual):
    return functools.partial(Streaming, make, **usual)


def killed(make, step):
    child = Child(lambda: fit_until(make(), step)).wait()
    assert child.code == -signal.SIGKILL, child.err
    return child


def trained_on(trainer):
    """Fit, and return the numbers of each shard's examples, by step."""
    seen, collate = {}, trainer.collate

    def noting(examples):
        is_a_check = sys.stdout is not outside
        if trainer._reprotrain_scope.call.purpose == "load" and not is_a_check:
            seen.setdefault(trainer.step, []).append([each[2] for each in examples])
        return collate(examples)

    outside, trainer.collate = sys.stdout, noting
    trainer.fit()
    return list(seen.values())


def noisy(self):
    numbers = list(range(22))
    random.shuffle(numbers)
    for number in numbers:
        x, y, _ = example(number)
        yield x + torch.rand(4) + np.random.rand() + 0.01 * self.step, y, number


def held(stream):
    def make(self):
        return vars(self).setdefault("_stream", stream())

    return make


class OwnGenerator(Toy):
    def __init__(self, run_dir="run", **settings):
        super().__init__(run_dir, steps_per_epoch=4, **settings)
        self.generator, self.made = np.random.default_rng(3), 0

    def train_data(self):
        while True:
            self.made += 1
            yield example(int(self.generator.integers(100)))

    def loss(self, model, batch):
        return super().loss(model, batch) * (1 + self.made / 1000)


LONG = {"batch_size": 100}
KINDS = {
    "a generator that draws": streaming(noisy),
    "passes within epochs": streaming(noisy, steps_per_epoch=3, epochs=4),
    "a state": streaming(lambda self: Counter(750), epochs=2, **LONG),
    "a state that is held": streaming(held(lambda: Counter(750)), epochs=2, **LONG),
    "a state that forgets": streaming(lambda self: Forgetful(), epochs=None, max_steps=12, **LONG),
    "two tasks": streaming(noisy, epochs=2, tasks=["a", "b"], ewc_lambda=1.0, ewc_examples=8),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_keeps_its_bits_over_kills_without_a_replay(kind):
    cls = KINDS[kind]
    cls("reference", shards=2).fit()
    for step in (3, 8, 10):
        child = killed(lambda: cls(shards=2, procs=1, checkpoint_every=1, workers=1), step)
        assert "replayed" not in child.err
    cls(shards=2, procs=1).fit()
    assert outcome("run") == outcome("reference")


def test_batches_are_consecutive_examples_and_each_pass_begins_anew():
    steps = trained_on(streaming(lambda self: Counter(8), epochs=2, shards=2, procs=1)())
    assert steps == [[[0, 1, 2], [3, 4, 5]], [[6], [7]]] * 2


def test_a_stream_gives_the_weights_of_the_same_batches_by_index():
    class Indexed(Toy):
        def train_data(self):
            return [*map(example, range(24))]

        def batches(self, data, epoch):
            return [range(at, at + 6) for at in range(0, 24, 6)]

    Indexed("indexed").fit()
    streaming(lambda self: map(example, range(24)))().fit()
    assert outcome("run")[1:] == outcome("indexed")[1:]


def test_each_pass_has_its_own_draws_and_number():
    class Told(Counter):
        def set_epoch(self, epoch):
            self.next += 100 * epoch
            self.stop += 100 * epoch

    first, second = trained_on(streaming(noisy, epochs=2, batch_size=22)("drawn"))
    assert first != second and sorted(first[0]) == sorted(second[0])
    assert trained_on(streaming(lambda self: Told(2), epochs=2)()) == [[[0, 1]], [[100, 101]]]


@pytest.mark.parametrize("steps", [10, 100])
def test_with_a_saved_state_a_resume_reads_as_little_at_any_step(steps):
    cls = streaming(lambda self: Counter(), epochs=None, batch_size=64)
    cls(max_steps=steps).fit()
    Path("made").unlink()
    cls(max_steps=steps).fit()
    assert 256 < len(Path("made").read_text()) < 900


def test_a_run_that_is_cut_short_and_extended_has_the_whole_runs_bits():
    cls = streaming(noisy)
    cls("reference", max_steps=11).fit()
    for steps in (2, 4, 11):
        cls(max_steps=steps).fit()
    assert outcome("run")[1:] == outcome("reference")[1:]


def from_a_file(self):
    return (example(int(line)) for line in Path("numbers").read_text().split())


def test_a_stream_that_has_changed_is_refused_with_the_step_or_drifts_on_request():
    cls, numbers = streaming(from_a_file, epochs=1, batch_size=10), [*map(str, range(300))]
    Path("numbers").write_text(" ".join(numbers))
    killed(lambda: cls(checkpoint_every=1), 20)
    numbers[135] = "0"
    Path("numbers").write_text(" ".join(numbers))
    with pytest.raises(ReprotrainError, match=r"(?s)at step 14, in the batch.*numbers"):
        cls().fit()
    assert not cls(allow_drift=True).fit()["exact"]


def test_a_change_after_the_position_gives_a_fresh_runs_bits():
    cls = streaming(from_a_file, epochs=1, batch_size=10)
    Path("numbers").write_text(" ".join(map(str, range(300))))
    killed(lambda: cls(checkpoint_every=1), 10)
    Path("numbers").write_text(" ".join(map(str, [*range(200), *range(50)])))
    cls().fit(), cls("reference").fit()
    assert outcome("run") == outcome("reference")


class Curriculum(Toy):
    level = 0

    def train_data(self):
        return (example(self.level * number) for number in range(30))

    def on_step_end(self, model, metrics):
        self.level = int(1000 * metrics["loss"]) % 11


class Growing(Toy):
    """Each pass is longer than the last, by an attribute and by registered state."""

    def __init__(self, run_dir="run", **settings):
        super().__init__(run_dir, **settings)
        self.limit, self.extra = 14, torch.zeros((), dtype=torch.long)
        self.register("extra", self.extra)

    def train_data(self):
        return map(example, range(self.limit + int(self.extra)))

    def on_epoch_end(self, *_):
        self.limit += 5
        self.extra += 2


class Mixture(Toy):
    """The stream holds a list that one hook replaces, and another changes."""

    def on_epoch_start(self, *_):
        self.weights = {"sources": [1.0] * 4}

    def train_data(self):
        weights = getattr(self, "weights", {"sources": [1.0] * 4})["sources"]
        return (example(random.choices(range(4), weights)[0]) for _ in range(30))

    def on_step_end(self, *_):
        self.weights["sources"][self.step % 4] *= 3


class Tallied(Toy):
    """The stream holds an array that `train_data` has made, and `loss` reads it."""

    tally = np.zeros(4)

    def train_data(self):
        self.tally = np.zeros(4)
        return self.counted(self.tally)

    def counted(self, counts):
        for number in range(30):
            counts[number % 4] += 1
            yield example(number)

    def loss(self, model, batch):
        return super().loss(model, batch) / (1 + float(self.tally.sum()))


@pytest.mark.parametrize("cls", [Growing, Curriculum, Mixture, Tallied, OwnGenerator])
def test_a_stream_is_replayed_only_if_what_it_reads_changes_within_a_pass(cls):
    cls("reference").fit()
    said = [killed(lambda: cls(checkpoint_every=1), step).err for step in (3, 4, 10)]
    assert any("replayed" in each for each in said) == (cls is not Growing)
    cls().fit(), cls().fit()
    assert outcome("run") == outcome("reference")


class Scaled:
    def __init__(self, level):
        self.level = level

    def __iter__(self):
        return (example(self.level * number) for number in range(48))


class MadeAndKept(Toy):
    def train_data(self):
        self.stream = Scaled(1)
        return self.stream

    def on_step_end(self, *_):
        self.stream.level += 1


class MadeByAHook(Toy):
    stream = Scaled(1)

    def on_epoch_start(self, *_):
        self.stream = Scaled(self.epoch + 1)

    def train_data(self):
        return iter(self.stream)


@pytest.mark.parametrize("cls", [MadeAndKept, MadeByAHook])
def test_a_stream_that_no_checkpoint_can_hold(cls):
    cls("reference").fit()
    killed(lambda: cls(checkpoint_every=1), 11)
    cls().fit(), cls().fit()
    assert outcome("run") == outcome("reference")


def test_a_changed_file_is_found_though_the_stream_follows_training():
    class FromAFile(Curriculum):
        def train_data(self):
            return (example(self.level + number) for *_, number in from_a_file(self))

    Path("numbers").write_text(" ".join(map(str, range(120))))
    FromAFile(epochs=1).fit(), FromAFile(epochs=1).fit()
    Path("numbers").write_text(" ".join(map(str, [*range(100), *range(20)])))
    with pytest.raises(ReprotrainError, match="step 17"):
        FromAFile(epochs=1).fit()


class ShuffledFiles(Counter):
    """Its state has its place, but not the order of files that it draws as it starts."""

    def __iter__(self):
        files = random.sample(range(2), 2)
        while self.next < 2000:
            self.next += 1
            yield example(1 if self.next < 900 else 5 + files[0])


@pytest.mark.parametrize("seed", range(3))
def test_a_draw_that_a_state_lacks_is_not_made_anew(seed):
    cls = streaming(lambda self: ShuffledFiles(), epochs=None, max_steps=11, seed=seed, **LONG)
    cls("reference").fit()
    killed(lambda: cls(checkpoint_every=1), 8)
    cls().fit()
    assert outcome("run") == outcome("reference")


@pytest.mark.parametrize("is_finished", [False, True])
def test_a_change_beyond_the_place_in_a_later_pass_is_refused(is_finished):
    cls, numbers = streaming(from_a_file, epochs=2, batch_size=30), [*map(str, range(300))]
    Path("numbers").write_text(" ".join(numbers))
    cls().fit() if is_finished else killed(lambda: cls(checkpoint_every=1), 13)
    Path("numbers").write_text(" ".join([*numbers[:250], "0", *numbers[251:]]))
    with pytest.raises(ReprotrainError, match=r"(?s)(in pass 1|step 9).*allow_drift"):
        cls().fit()
    assert not cls(allow_drift=True).fit()["exact"]


def test_a_shuffle_within_train_data_differs_in_each_pass():
    cls = streaming(lambda self: map(example, random.sample(range(22), 22)), batch_size=22)
    assert len({tuple(batch) for [batch] in trained_on(cls())}) == 3


def test_a_stream_that_differs_between_processes_is_refused():
    def own(self):
        for number in range(200):
            yield example(number + (number > 100 and rank()))

    child = Child(lambda: streaming(own, batch_size=50)(shards=2, procs=2).fit()).wait()
    assert child.code and "the stream gave process 1 other examples than process 0" in child.err


def test_a_fork_whose_stream_differs_begins_a_new_pass():
    def scaled(self):
        return (example(n + 1000 * (n > 70) * (self.config.optimizer.lr > 0.1)) for n in range(300))

    cls = streaming(scaled, epochs=None, max_steps=6, batch_size=30)
    cls().fit()
    for run, lr, first in (("on", 0.01, 120), ("anew", 0.2, 0)):
        reprotrain.fork("run", step=4, factory=cls, run_dir=run, lr=lr)
        assert reprotrain.replay(run, 5, factory=cls).indices[0] == first


def lanes(self):
    return Lanes([Counter(stop, n, 5) for n, stop in enumerate([2000, 2000, 4000, 90, 2000])])


def test_a_shard_takes_from_its_lanes_in_turn():
    three = streaming(lambda self: Lanes(Counter(n + 3, n) for n in (0, 10, 20)), epochs=1)
    assert trained_on(three(shards=2, procs=1, batch_size=4)) == [
        [[0, 20], [10, 11]],
        [[1, 21], [12]],
        [[2, 22]],
    ]


def test_lanes_give_one_result_on_1_2_and_4_processes_and_across_kills():
    cls = streaming(lanes, epochs=2, shards=4, batch_size=400)
    cls("reference", procs=1).fit()
    killed(lambda: cls(procs=2, checkpoint_every=1), 8)
    Child(lambda: cls(procs=4).fit()).ok()
    assert outcome("run") == outcome("reference")


class HeldLanes(Toy):
    def __init__(self, run_dir="run", **settings):
        super().__init__(run_dir, shards=2, epochs=2, batch_size=200, **settings)
        self.lanes = Lanes([Counter(1400, n, 2) for n in range(2)])

    def train_data(self):
        return self.lanes


class LanesThatDraw(Toy):
    def __init__(self, run_dir="run", **settings):
        super().__init__(run_dir, shards=2, **settings)
        self.generators = [np.random.default_rng(n) for n in range(2)]

    def train_data(self):
        return Lanes(map(self.lane, self.generators))

    def lane(self, generator):
        return (example(int(generator.integers(99))) for _ in range(12))


@pytest.mark.parametrize("cls", [HeldLanes, LanesThatDraw])
def test_lanes_that_the_trainer_holds_survive_kills_on_any_processes(cls):
    cls("reference", procs=1).fit()
    for procs, step in ((2, 6), (1, 9), (2, 11)):
        killed(functools.partial(cls, procs=procs, checkpoint_every=1), step)
    cls(procs=1).fit()
    assert outcome("run") == outcome("reference")


@pytest.mark.parametrize("reader", ["loss", "collate"])
def test_lanes_that_count_together_stay_on_one_process(reader):
    class Collating(Toy):
        def __init__(self, run_dir="run", **settings):
            super().__init__(run_dir, steps_per_epoch=4, **settings)
            self.made = 0

        def collate(self, examples):
            return super().collate([(x * self.made, y) for x, y, *_ in examples])

    class Together(OwnGenerator if reader == "loss" else Collating):
        def train_data(self):
            return Lanes(self.lane() for _ in range(2))

        def lane(self):
            while True:
                self.made += 1
                yield example(3)

    Together("reference", shards=2, procs=1).fit()
    said = Child(lambda: Together(shards=2, procs=2).fit()).ok().err
    assert "changes and reads self.made" in said
    assert outcome("run") == outcome("reference")


def test_a_schedule_lasts_until_the_longest_lane_ends():
    cls = streaming(lambda self: Lanes([[example(1)] * 3, [example(2)] * 30]), epochs=1)
    cls(shards=2, procs=1, schedule={"name": "linear"}).fit()
    rates = [line["lr"] for line in journal_of("run")]
    assert len(rates) == 10 and rates == sorted(set(rates), reverse=True) and rates[-1] > 0


def test_a_process_reads_only_its_own_lanes():
    def lane(number):
        for count in range(200):
            if count > 100:
                with open(f"lane{number}", "a") as readers:
                    readers.write(f"{rank()}\n")
            yield example(count)

    cls = streaming(lambda self: Lanes(map(lane, range(2))), epochs=1, batch_size=50)
    Child(lambda: cls(shards=2, procs=2).fit()).ok()
    assert [set(Path(f"lane{n}").read_text().split()) for n in (0, 1)] == [{"0"}, {"1"}]


def test_replay_fork_and_verify():
    cls = streaming(lambda self: Counter(), epochs=None, max_steps=12, **LONG)
    cls().fit()
    replayed = reprotrain.replay("run", 7, factory=cls)
    assert [each[2] for each in replayed.examples()] == replayed.indices == [*range(600, 700)]
    assert reprotrain.verify(cls, steps=3).ok

    same = reprotrain.fork("run", step=7, factory=cls, run_dir="same")
    assert same["fingerprint"] == result_of("run")["fingerprint"]

    for _ in range(2):  # the second opening reads the stream again, in batches of both sizes
        reprotrain.fork("run", step=7, factory=cls, run_dir="wider", batch_size=150)
    assert journal_of("wider")[:7] == journal_of("run")[:7]
    assert reprotrain.replay("wider", 12, factory=cls).indices == [*range(1300, 1450)]


@pytest.mark.parametrize("step", [3, 4])  # at an epoch's end, and within the next
def test_a_fork_keeps_the_length_that_max_steps_gave_the_schedule(step):
    decaying = {"epochs": 3, "max_steps": 8, "batch_size": 100, "schedule": {"name": "cosine"}}
    cls = streaming(lambda self: (example(n) for n in range(300)), **decaying)
    cls().fit()
    reprotrain.fork("run", step=step, factory=cls, run_dir="fork", clip_norm=1e9)
    assert journal_of("fork") == journal_of("run")


def shared_generator(self):
    generator = random.Random(0)
    return Lanes((example(generator.randrange(99)) for _ in range(99)) for _ in range(2))


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda self: iter([]), {}, "no examples"),
        (lambda self: None, {}, "returned a NoneType"),
        (lambda self: {1, 2}, {}, "Sort it"),
        (lambda self: DataLoader(Counter()), {}, "makes batches"),
        (held(lambda: iter([1])), {}, "only once"),
        (lambda self: iter([random.SystemRandom().random()]), {}, "a seed"),
        (shared_generator, {"shards": 2}, "lanes share"),
        (lambda self: Lanes([Counter()]), {"shards": 2}, "1 lanes"),
        (noisy, {"schedule": {"name": "cosine"}}, "needs the number of steps"),
        (noisy, {"ewc_lambda": 1.0, "ewc_examples": None}, "ewc_examples"),
    ],
)
def test_what_cannot_be_a_stream_is_refused_in_plain_words(make, settings, message):
    with pytest.raises(ReprotrainError, match=message):
        streaming(make)(**settings).fit()


def test_batches_is_not_ignored():
    with pytest.raises(ReprotrainError, match="Remove batches"):
        type("Odd", (Streaming,), {"batches": lambda self, data, epoch: [[0]]})(noisy).fit()


def write_tables():
    import pandas

    for part in range(4):
        rows = [{"number": number} for number in range(part, 1000, 4)]
        pandas.DataFrame(rows).to_parquet(f"{part}.parquet", row_group_size=50)
        Path(f"{part}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


class Tables(Toy):
    def __init__(self, run_dir="run", kind="plain", **settings):
        steps = 10 if kind == "endless" else None
        super().__init__(run_dir, batch_size=100, epochs=2, steps_per_epoch=steps, **settings)
        self.kind = kind
        self.held = self.table("parquet", "parquet")

    def table(self, builder, suffix):
        from datasets import load_dataset

        files = f"*.{suffix}"
        return load_dataset(builder, data_files=files, split="train", streaming=True)

    def train_data(self):
        from datasets import interleave_datasets
        from torchdata import nodes
        from torchdata.stateful_dataloader import StatefulDataLoader

        match self.kind:
            case "held":
                return self.held
            case "mixed":
                both = [self.held, self.table("json", "jsonl").map(lambda row: row | {"more": 1})]
                return interleave_datasets(both, [0.8, 0.2], seed=1).select_columns("number")
            case "shuffled":
                return self.table("json", "jsonl").shuffle(seed=1, buffer_size=64)
            case "endless":
                return self.held.shuffle(seed=1, buffer_size=64).repeat(None)
            case "loader":
                rows = [{"number": number} for number in range(1000)]
                return StatefulDataLoader(rows, batch_size=None, shuffle=True)
            case "nodes":
                numbers = nodes.IterableWrapper(range(1000))
                return nodes.Loader(nodes.Mapper(numbers, lambda number: {"number": number}))

    def collate(self, examples):
        rows = [example(row.pop("number")) if isinstance(row, dict) else row for row in examples]
        return super().collate(rows)


@pytest.mark.parametrize("kind", ["held", "mixed", "shuffled", "endless", "loader", "nodes"])
def test_the_streams_of_datasets_and_torchdata(kind, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(Path("hf").absolute()))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def interrupted_and_not():
        def noting(*arguments, **options):
            readers = read_again(*arguments, **options)
            print("from marks" if options.get("from_marks") else "", file=sys.__stderr__)
            return readers

        read_again, stream_place._read_again = stream_place._read_again, noting
        import datasets

        datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
        write_tables()
        Tables("reference", kind).fit()
        for step in (8, 10, 17):
            with pytest.raises(reprotrain.Interrupted):
                fit_until(Tables(kind=kind), step, signal.SIGTERM)
        Tables(kind=kind).fit()

    child = Child(interrupted_and_not).ok()
    assert outcome("run") == outcome("reference")
    assert "replayed" not in child.err and "Changed" not in child.err
    assert ("from marks" in child.err) == (kind not in ("shuffled", "endless"))


@given(st.integers(1, 300), st.integers(1, 40), st.integers(0, 9))
def test_a_scattered_order_has_each_example_once(size, batch_size, seed):
    batches = order.scattered(size, batch_size, seed, 1)
    assert sorted(itertools.chain(*batches)) == [*range(size)]
    assert list(batches[1:]) == list(batches)[1:]


def test_a_scattered_order_is_even_and_stays_as_it_is():
    first, second = (np.array(order.scattered(10**9, 4000, 0, epoch)[0]) for epoch in (1, 2))
    assert np.bincount(first // 10**8).min() > 340
    assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.05
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05
    assert first[:3].tolist() == [592401136, 911478818, 342068841]


class Billion:
    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        return example(index)


def test_a_billion_examples_train_and_resume_in_2_gb():
    cls = streaming(lambda self: Billion(), epochs=None, ewc_lambda=1.0, ewc_examples=8)

    def limited():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        cls(max_steps=2).fit(), cls(max_steps=4).fit(), cls("reference", max_steps=4).fit()

    Child(limited).ok()
    assert outcome("run")[1:] == outcome("reference")[1:]
