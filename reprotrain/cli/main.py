"""`python -m reprotrain` starts here, and turns its arguments into an exit code."""

import argparse
import ctypes
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from ..errors import STOP_SIGNALS, Interrupted, ReprotrainError, suggestion
from ..installation import CONFIGS, SYSTEMS, VERSION
from ..log import printable
from .commands import COMMANDS, declare_config_options

_PROGRAM = "python -m reprotrain"
_HELP = """\
Training that gives the same bits, every time. The same command resumes a run.

usage: python -m reprotrain +recipe=NAME [key=value ...] [options]
       python -m reprotrain COMMAND ...        (each has its own --help)

{groups}
common settings (--cfg job shows all):
  data.train=FILE data.valid=FILE data.test=FILE     your own data
  seed  optimizer.lr  trainer.epochs  trainer.max_steps  trainer.batch_size
  trainer.shards  trainer.threads  trainer.portable  what is computed
  trainer.arithmetic=universal                       the same bits on any machine, more slowly
  run.device                                         cpu or cuda; each gives its own bits
  run.dir  run.procs  run.workers  run.fsdp          where and how; never changes the bits
  checkpoint.every_steps  checkpoint.keep            how often to save, how many to keep

options:
  --cfg job           print the composed config, and do not train
  --cfg hydra         print Hydra's own; -p KEY prints a part of either
  -m, --multirun      run every combination, as in seed=1,2,3, by Hydra's launcher and sweeper
  --config-dir DIR    also look for configs, your own recipes say, in DIR
  --config-name NAME  use DIR/NAME.yaml
  --version

commands:
{commands}

exit codes: 0 done; 1 verify, diff or reproduce found a difference; 2 an error in the input;
3 another process of the run died; 128 + the signal after an interruption

{systems}"""


class Parser(argparse.ArgumentParser):
    """Raises our own error, and suggests the option that a mistyped one stands for."""

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        parsed, unknown = self.parse_known_intermixed_args(arguments)
        if unknown:
            options = self._option_string_actions
            hint = f" {suggestion(unknown[0], options)}" if unknown[0].startswith("-") else ""
            self.error(f"unrecognized arguments: {' '.join(unknown)}", hint)
        return parsed

    def error(self, message: str, hint: str = "") -> NoReturn:
        raise ReprotrainError(f"{message.rstrip('.')}.{hint} See `{self.prog} --help`.")


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # so that the locale cannot change the output
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    for number in STOP_SIGNALS:
        signal.signal(number, _interrupt)
    keep_freed_memory()
    try:
        return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except ReprotrainError as error:
        lines = [f"error: {error}", *getattr(error, "__notes__", [])]
        print(printable("\n".join(lines)), file=sys.stderr)
        return error.exit_code
    except Interrupted as stop:
        return 128 + stop.signal
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _interrupt(number: int, _: object) -> NoReturn:
    raise Interrupted(number)


def _dispatch(arguments: list[str]) -> int:
    first = arguments[0] if arguments else "--help"
    if sys.platform == "win32" and not {"-h", "--help", "--version"} & {first, *arguments}:
        raise ReprotrainError(SYSTEMS)
    if first in COMMANDS:
        declare, run = COMMANDS[first]
        parser = Parser(f"{_PROGRAM} {first}", description=run.__doc__, allow_abbrev=False)
        declare(parser)
        return run(parser.parse(arguments[1:])) or 0
    if {"-h", "--help"} & {first, *arguments}:
        print(_help())
        return 0
    if first.isidentifier():
        if (CONFIGS / "recipe" / f"{first}.yaml").exists():
            raise ReprotrainError(f"To train this recipe, write +recipe={first}.")
        raise ReprotrainError(f"There is no command '{first}'. {suggestion(first, COMMANDS)}")
    parser = Parser(_PROGRAM, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra"])
    parser.add_argument("--package", "-p")
    parser.add_argument("--resolve", action="store_true")  # as Hydra's; --cfg always resolves
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--version", action="version", version=VERSION)
    declare_config_options(parser)
    options = parser.parse(arguments)
    from .train import train

    return train(options)


def _help() -> str:
    groups = ""
    for group in ("+recipe", "+experiment", "data", "model", "+preset"):
        groups += f"{group}=\n"
        for file in sorted(CONFIGS.glob(f"{group.lstrip('+')}/*.yaml")):
            if not file.stem.startswith("synthetic"):
                groups += f"  {file.stem:<18} {file.read_text().splitlines()[1][2:]}\n"
    commands = (f"  {name:<9} {run.__doc__}" for name, (_, run) in COMMANDS.items())
    return _HELP.format(groups=groups, commands="\n".join(commands), systems=SYSTEMS)


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default each is unmapped, and faulted in again."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(mmap_threshold, 1 << 28)
        mallopt(trim_threshold, (1 << 31) - 1)
