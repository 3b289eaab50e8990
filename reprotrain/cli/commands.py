"""These are the commands other than training. Each imports what it needs when it is run."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import ReprotrainError
from ..log import log, printable
from ..storage.files import finite
from .fitting import keep_freed_memory

if TYPE_CHECKING:
    from .compose import Job

_RUN = "a run folder"
_MOVED = "for data that has moved"
_TASK = "in a run of several tasks; by default the last"
_MODEL = "a run folder (its best checkpoint), a checkpoint, or an export"


def declare_config_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--config-dir", "-cd", "--config-path", "-cp", action="append", default=[], metavar="DIR"
    )
    parser.add_argument("--config-name", "-cn", metavar="NAME")


def _declare_settings(parser: ArgumentParser, text: str, metavar: str = "key=value") -> None:
    parser.add_argument("settings", nargs="*", default=[], metavar=metavar, help=text)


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
    for name in settings.keys() & {"run", "step", "steps", "factory"}:  # the functions' own
        raise ReprotrainError(f"There is no setting '{name}'. See the command's --help.")
    return settings


def _print_json(value: Any, indent: int | None = None) -> None:
    text = json.dumps(finite(value), ensure_ascii=False, indent=indent, default=_jsonable)
    print("".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in text))


def _jsonable(value: Any) -> Any:
    return finite(value.tolist()) if hasattr(value, "tolist") else str(value)


def _declare_predict(parser: ArgumentParser) -> None:
    parser.add_argument("run", help=_MODEL)
    parser.add_argument("file", help='the inputs, or "-" for stdin')
    _declare_settings(parser, "such as search.beam=1")
    parser.add_argument("--task", help=_TASK)
    parser.add_argument("--whole", action="store_true", help="read a pipe to its end first")


def predict(options: Namespace) -> int:
    """Write one line on stdout for each input."""
    from ..commands.load import answers, load

    keep_freed_memory()
    trained = load(options.run, task=options.task, **_settings(options.settings))
    for output in answers(trained, Path(options.file), options.whole):
        if isinstance(output, str):  # one line each, whatever it holds
            breaks = "\n\r\v\f\x1b\x1c\x1d\x1e\x85\u2028\u2029"
            print(output.translate({ord(c): ascii(c)[1:-1] for c in breaks}))
        else:
            _print_json(output)
        sys.stdout.flush()
    return 0


def _declare_data(parser: ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="+recipe=NAME key=value")
    declare_config_options(parser)


def data(options: Namespace) -> int:
    """Show what a run would read, without training."""
    job = _job(options.overrides, options)
    from ..commands.data import describe

    print(printable(describe(job.trainer())))
    return 0


def _declare_evaluate(parser: ArgumentParser) -> None:
    parser.add_argument("run", help=_MODEL)
    _declare_settings(parser, "FILE is short for data.test=FILE", "FILE | key=value")
    parser.add_argument("--split", choices=["valid", "test"], help="by default test, or else valid")
    parser.add_argument("--task", help=_TASK)


def evaluate(options: Namespace) -> int:
    """Score a model on its test data, or on a file. Prints JSON."""
    from ..commands.load import load

    files = [word for word in options.settings if "=" not in word or Path(word).exists()]
    if len(files) > 1:
        raise ReprotrainError(f"Name one file to evaluate on, not {len(files)}.")
    settings = _settings([word for word in options.settings if word not in files])
    split = options.split
    if files:
        settings["data.test"] = files[0]
    elif split is None and "data.valid" in settings:
        split = "valid"
    _print_json(load(options.run, task=options.task, **settings).evaluate(split), indent=2)
    return 0


def _declare_inspect(parser: ArgumentParser) -> None:
    parser.add_argument("run", help=_RUN)
    parser.add_argument("--json", action="store_true", help="print the manifest and the result")


def inspect(options: Namespace) -> int:
    """Describe a run: its state, epochs, checkpoints and origin."""
    from ..commands.inspect import Overview

    run = Overview(options.run)
    if options.json:
        _print_json(
            {"result": run.result, "epochs": run.epochs, "manifest": run.manifest.to_plain()},
            indent=2,
        )
    else:
        print(printable(run.describe()))
    return 0


def _declare_export(parser: ArgumentParser) -> None:
    parser.add_argument("run", help=_MODEL)
    parser.add_argument("folder", nargs="?", help="a new folder; by default <run's name>-export")
    parser.add_argument("--out", "-o", help="the same as FOLDER")
    parser.add_argument(
        "--format",
        choices=["reprotrain", "huggingface"],
        default="reprotrain",
        help="huggingface is for from_pretrained and pipeline",
    )


def export(options: Namespace) -> int:
    """Write the best weights, config and vocabulary as a small folder."""
    from ..commands.export import export

    print(export(options.run, options.out or options.folder, format=options.format))
    return 0


def _declare_verify(parser: ArgumentParser) -> None:
    parser.add_argument("what", nargs="*", metavar="RUN | +recipe=NAME key=value")
    parser.add_argument("--all", action="store_true", help="compute every step of RUN again")
    parser.add_argument("--steps", type=int, help="steps in each trial or sample")
    declare_config_options(parser)


def verify(options: Namespace) -> int:
    """Check a run's files and bits, or test a setup before a long run."""
    from ..commands.verify import api

    steps: Any = "all" if options.all else options.steps
    if options.what and ("=" not in options.what[0] or Path(options.what[0]).exists()):
        verdict = api.verify(options.what[0], steps=steps, **_settings(options.what[1:]))
    else:
        verdict = api.verify(_job(options.what, options).trainer, steps=steps)
    print(printable(str(verdict)))
    return int(not verdict.ok)


def _declare_diff(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs=2, metavar="RUN", help=_RUN)


def diff(options: Namespace) -> int:
    """List how two runs differ, and the first step at which they part."""
    from ..commands.diff import diff

    difference = diff(*options.runs)
    print(printable(str(difference)))
    return int(not difference.same)


def _declare_replay(parser: ArgumentParser) -> None:
    parser.add_argument("run", help=_RUN)
    _declare_settings(parser, _MOVED)
    parser.add_argument("--step", type=int, required=True)
    parser.add_argument("--examples", action="store_true", help="show the step's examples")
    parser.add_argument(
        "--out", "-o", metavar="FOLDER", help="write the state there as a checkpoint"
    )


def replay(options: Namespace) -> int:
    """Rebuild the exact state at any step."""
    from ..commands.replay import replay
    from ..tables import format_metrics

    replayed = replay(options.run, options.step, **_settings(options.settings))
    print(f"step {replayed.step}  fingerprint {replayed.fingerprint}")
    record = {
        key: value for key, value in replayed.record.items() if key not in ("step", "metrics")
    }
    print(replayed.fault or format_metrics(record | replayed.record.get("metrics", {})))
    if options.examples:
        for index, example in zip(replayed.indices, replayed.texts(), strict=True):
            print(printable(f"{index}\t{' '.join(example.split())[:1000]}"))
    if options.out:
        log.info(f"Wrote {replayed.save(options.out)}")
    return 0


def _declare_report(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help=_RUN)
    parser.add_argument("--out", "-o", default="report.html", help="by default report.html")


def report(options: Namespace) -> int:
    """Write one HTML page on one or more runs."""
    from ..commands.report import report

    print(report(*options.runs, out=options.out))
    return 0


def _declare_fork(parser: ArgumentParser) -> None:
    parser.add_argument("run", help=_RUN)
    _declare_settings(parser, "to change")
    parser.add_argument("--step", type=int, help="by default the newest checkpoint's")


def fork(options: Namespace) -> int:
    """Train a new run on from any step of another, with other settings or edited code."""
    from ..commands.fork.api import fork

    keep_freed_memory()
    print(printable(str(fork(options.run, options.step, **_settings(options.settings))["run_dir"])))
    return 0


def _declare_reproduce(parser: ArgumentParser) -> None:
    parser.add_argument("run", help=_RUN)
    _declare_settings(parser, _MOVED)


def reproduce(options: Namespace) -> int:
    """Train a run again, by running the source that its folder holds, and compare."""
    from ..commands.reproduce import reproduce

    outcome = reproduce(options.run, **_settings(options.settings))
    print(printable(str(outcome)))
    return int(not outcome.ok)


def _declare_list(parser: ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", default="runs", help="by default runs")
    parser.add_argument("--json", action="store_true")


def list_runs(options: Namespace) -> int:
    """Show the runs in a folder, best first, with the settings that differ."""
    from ..commands.listing import format_runs, list_runs

    rows = list_runs(options.folder)
    if options.json:
        _print_json([vars(row) for row in rows], indent=2)
    else:
        print(format_runs(rows))
    return 0


COMMANDS: dict[str, tuple[Callable[[ArgumentParser], None], Callable[[Namespace], int]]] = {
    "data": (_declare_data, data),
    "predict": (_declare_predict, predict),
    "evaluate": (_declare_evaluate, evaluate),
    "inspect": (_declare_inspect, inspect),
    "export": (_declare_export, export),
    "verify": (_declare_verify, verify),
    "diff": (_declare_diff, diff),
    "replay": (_declare_replay, replay),
    "report": (_declare_report, report),
    "list": (_declare_list, list_runs),
    "fork": (_declare_fork, fork),
    "reproduce": (_declare_reproduce, reproduce),
}
