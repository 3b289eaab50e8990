"""These are the commands other than training. Each imports what it needs when it is run."""

import itertools
import json
import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import reprotrain  # which imports each function on its first use

from ..errors import ReprotrainError
from ..log import log, printable
from ..storage.files import finite
from ..tables import format_metrics

if TYPE_CHECKING:
    from .compose import Job

Declare = Callable[[ArgumentParser], object]
Run = Callable[[Namespace], int | None]  # one that compares returns its exit code
COMMANDS: dict[str, tuple[Declare, Run]] = {}
_OF_THE_FUNCTIONS = {"run", "step", "steps", "factory", "task", "trust_code"}  # their keywords


def _argument(*names: str, **details: Any) -> Declare:
    return lambda parser: parser.add_argument(*names, **details)


def _command(name: str, *arguments: Declare) -> Callable[[Run], Run]:
    """Register a function as a command. Its docstring is its help."""

    def register(run: Run) -> Run:
        COMMANDS[name] = (lambda parser: [declare(parser) for declare in arguments]), run
        return run

    return register


def declare_config_options(parser: ArgumentParser) -> None:
    names = "--config-dir", "-cd", "--config-path", "-cp"
    parser.add_argument(*names, action="append", default=[], metavar="DIR")
    parser.add_argument("--config-name", "-cn", metavar="NAME")


def _overrides(text: str | None, metavar: str = "key=value") -> Declare:
    return _argument("settings", nargs="*", default=[], metavar=metavar, help=text)


_RUN = _argument("run", help="a run folder")
_MODEL = _argument("run", help="a run folder (its best checkpoint), a checkpoint, or an export")
_MOVED = _overrides("for data that has moved")
_TRUST = _argument("--trust-code", action="store_true", help="let another's run have its code run")
_TASK = _argument("--task", help="in a run of several tasks; by default the last")


def _job(overrides: Sequence[str], options: Namespace) -> "Job":
    from .compose import compose
    from .overrides import of_one_job

    folders = [Path(folder).absolute() for folder in options.config_dir]
    return compose(of_one_job(overrides), folders, options.config_name)


def _settings(arguments: Sequence[str]) -> dict[str, Any]:
    if not arguments:
        return {}
    from .overrides import of_one_job, parse

    settings = {o.key_or_group: o.value() for o in map(parse, of_one_job(arguments))}
    for name in settings.keys() & _OF_THE_FUNCTIONS:
        raise ReprotrainError(f"There is no setting '{name}'. See the command's --help.")
    return settings


def _keywords(options: Namespace) -> dict[str, Any]:
    return _settings(options.settings) | {"trust_code": options.trust_code}


def _print_json(value: Any, indent: int | None = None) -> None:
    text = json.dumps(finite(value), ensure_ascii=False, indent=indent, default=_jsonable)
    print("".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in text))


def _jsonable(value: Any) -> Any:
    return finite(value.tolist()) if hasattr(value, "tolist") else str(value)


@_command(
    "data",
    _argument("overrides", nargs="*", metavar="+recipe=NAME key=value"),
    declare_config_options,
)
def data(options: Namespace) -> None:
    """Show what a run would read, without training."""
    job = _job(options.overrides, options)
    from ..commands.data import describe

    print(printable(describe(job.trainer())))


@_command(
    "predict",
    _MODEL,
    _argument("file", help='the inputs, or "-" for stdin'),
    _overrides("such as search.beam=1"),
    _TASK,
    _TRUST,
    _argument("--whole", action="store_true", help="read a pipe to its end first"),
)
def predict(options: Namespace) -> None:
    """Write one line on stdout for each input."""
    from ..commands.load import answers, load

    trained = load(options.run, task=options.task, **_keywords(options))
    for output in answers(trained, Path(options.file), options.whole):
        if isinstance(output, str):  # one line each, whatever it holds
            breaks = "\n\r\v\f\x1b\x1c\x1d\x1e\x85\u2028\u2029"
            print(output.translate({ord(c): ascii(c)[1:-1] for c in breaks}))
        else:
            _print_json(output)
        sys.stdout.flush()


@_command(
    "evaluate",
    _MODEL,
    _overrides("FILE is short for data.test=FILE", "FILE | key=value"),
    _argument("--split", choices=["valid", "test"], help="by default test, or else valid"),
    _argument("--out", "-o", help="also write a page on the errors, with their picture"),
    _TASK,
    _TRUST,
)
def evaluate(options: Namespace) -> None:
    """Score a model on its test data, or on a file. Prints JSON, and a recipe's errors."""
    from ..commands.report import report_findings

    files = [word for word in options.settings if "=" not in word or Path(word).exists()]
    if len(files) > 1:
        raise ReprotrainError(f"Name one file to evaluate on, not {len(files)}.")
    settings = _settings([word for word in options.settings if word not in files])
    settings["trust_code"] = options.trust_code
    split = options.split
    if files:
        settings["data.test"] = files[0]
    elif split is None and "data.valid" in settings:
        split = "valid"
    trained = reprotrain.load(options.run, task=options.task, **settings)
    scores, findings = trained.examine(split)
    _print_json(scores, indent=2)
    if findings is not None:
        log.info(f"\n{findings}")
    if options.out:
        report_findings(findings, Path(options.run).resolve().name, options.out)


@_command(
    "inspect",
    _RUN,
    _argument("--json", action="store_true", help="print the manifest and the result"),
)
def inspect(options: Namespace) -> None:
    """Describe a run: its state, epochs, checkpoints and origin."""
    from ..commands.inspect import Overview

    run = Overview(options.run)
    if options.json:
        manifest = run.manifest.to_plain()
        _print_json({"result": run.result, "epochs": run.epochs, "manifest": manifest}, indent=2)
    else:
        print(printable(run.describe()))


@_command(
    "export",
    _MODEL,
    _argument("folder", nargs="?", help="a new folder; by default <run's name>-export"),
    _argument("--out", "-o", help="the same as FOLDER"),
    _argument(
        "--format",
        choices=["reprotrain", "huggingface"],
        default="reprotrain",
        help="huggingface is for from_pretrained and pipeline",
    ),
    _TRUST,
)
def export(options: Namespace) -> None:
    """Write the best weights, config and vocabulary as a small folder."""
    out = options.out or options.folder
    print(reprotrain.export(options.run, out, format=options.format, trust_code=options.trust_code))


@_command(
    "verify",
    _argument("what", nargs="*", metavar="RUN | +recipe=NAME key=value"),
    _argument("--all", action="store_true", help="compute every step of RUN again"),
    _argument("--steps", type=int, help="steps in each trial or sample"),
    _TRUST,
    declare_config_options,
)
def verify(options: Namespace) -> int:
    """Check a run's files and bits, or test a setup before a long run."""
    steps: Any = "all" if options.all else options.steps
    if options.what and ("=" not in options.what[0] or Path(options.what[0]).exists()):
        settings = _settings(options.what[1:]) | {"trust_code": options.trust_code}
        verdict = reprotrain.verify(options.what[0], steps=steps, **settings)
    else:
        verdict = reprotrain.verify(_job(options.what, options).trainer, steps=steps)
    print(printable(str(verdict)))
    return int(not verdict.ok)


@_command("diff", _argument("runs", nargs=2, metavar="RUN", help="a run folder"))
def diff(options: Namespace) -> int:
    """List how two runs differ, and the first step at which they part."""
    difference = reprotrain.diff(*options.runs)
    print(printable(str(difference)))
    return int(not difference.same)


@_command(
    "replay",
    _RUN,
    _MOVED,
    _argument("--step", type=int, required=True),
    _argument("--examples", action="store_true", help="show the step's examples"),
    _argument("--out", "-o", metavar="FOLDER", help="write the state there as a checkpoint"),
    _TRUST,
)
def replay(options: Namespace) -> None:
    """Rebuild the exact state at any step."""
    replayed = reprotrain.replay(options.run, options.step, **_keywords(options))
    print(f"step {replayed.step}  fingerprint {replayed.fingerprint}")
    record = {k: v for k, v in replayed.record.items() if k not in ("step", "metrics")}
    print(replayed.fault or format_metrics(record | replayed.record.get("metrics", {})))
    if options.examples:
        indices = itertools.chain(replayed.indices, itertools.repeat("rehearsed"))
        for index, example in zip(indices, replayed.texts(), strict=False):
            print(printable(f"{index}\t{' '.join(example.split())[:1000]}"))
    if options.out:
        log.info(f"Wrote {replayed.save(options.out)}")


@_command(
    "report",
    _argument("runs", nargs="+", metavar="RUN", help="a run folder"),
    _argument("--out", "-o", default="report.html", help="by default report.html"),
    _argument(
        "--errors",
        action=BooleanOptionalAction,
        help="score again, and quote what goes wrong; by default for one run of a recipe",
    ),
)
def report(options: Namespace) -> None:
    """Write one HTML page on one or more runs."""
    print(reprotrain.report(*options.runs, out=options.out, errors=options.errors))


@_command(
    "list",
    _argument("folder", nargs="?", default="runs", help="by default runs"),
    _argument("--json", action="store_true"),
)
def list_runs(options: Namespace) -> None:
    """Show the runs in a folder, best first, with the settings that differ."""
    from ..commands.listing import format_runs, list_runs

    rows = list_runs(options.folder)
    if options.json:
        _print_json([vars(row) for row in rows], indent=2)
    else:
        print(format_runs(rows))


@_command(
    "fork",
    _RUN,
    _overrides("to change"),
    _argument("--step", type=int, help="by default the newest checkpoint's"),
    _TRUST,
)
def fork(options: Namespace) -> None:
    """Train a new run on from any step of another, with other settings or edited code."""
    result = reprotrain.fork(options.run, options.step, **_keywords(options))
    print(printable(str(result["run_dir"])))


@_command("reproduce", _RUN, _MOVED)
def reproduce(options: Namespace) -> int:
    """Train a run again, by running the source that its folder holds, and compare."""
    outcome = reprotrain.reproduce(options.run, **_settings(options.settings))
    print(printable(str(outcome)))
    return int(not outcome.ok)
