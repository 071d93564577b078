"""Argument parsing and entry points, shared by all scripts."""

import argparse
import functools
import io
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from signs_and_steering.console import (
    INSTALLED_COMMANDS,
    SCRIPT_DIRECTORY,
    UserError,
    format_command,
    log,
    sanitize_lines,
)

INTERRUPTED_EXIT_CODE = 130


def define_command(main: Callable[[list[str]], None]) -> Callable[..., None]:
    """Decorate `main` to default to `sys.argv`, and to exit with one line on UserError, OSError or Ctrl-C."""

    @functools.wraps(main)
    def run_main(arguments: Sequence[object] | None = None) -> None:
        if sys.stderr is None:  # The descriptor was closed before the process started.
            sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        if isinstance(sys.stdout, io.TextIOWrapper):
            # A Windows code page cannot encode every file name.
            sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
        try:
            main(sys.argv[1:] if arguments is None else [str(argument) for argument in arguments])
        except (UserError, OSError) as error:
            sys.exit(f"error: {sanitize_lines(error)}")
        except KeyboardInterrupt:
            log("Stopped.")
            sys.exit(INTERRUPTED_EXIT_CODE)

    return run_main


def run_installed_command() -> None:
    """Run the script that `sys.argv[0]` stands for. This is the entry point of every command that pip installs."""
    scripts = {command: script for script, command in INSTALLED_COMMANDS.items()}
    script_path = SCRIPT_DIRECTORY / scripts[Path(sys.argv[0]).stem]
    sys.path.insert(0, str(SCRIPT_DIRECTORY))  # The scripts import util.py.
    runpy.run_path(str(script_path), run_name="__main__")


class _StoreOrExtend(argparse.Action):
    """Store a value, but extend an option that takes several, so that `--data a --data b` does not lose `a`."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option: str | None = None) -> None:
        previous = getattr(namespace, self.dest)
        is_repeated = option and self.nargs == "+" and previous is not self.default
        setattr(namespace, self.dest, previous + values if is_repeated else values)


def create_parser(usage: str | None) -> argparse.ArgumentParser:
    """Create a parser that is described by `usage`, with the example commands adapted to this installation."""
    for script in INSTALLED_COMMANDS:
        usage = (usage or "").replace(f"python {script}", format_command(script))
    parser = argparse.ArgumentParser(description=usage, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.register("action", None, _StoreOrExtend)
    return parser


def reject_unused_options(
    parser: argparse.ArgumentParser, arguments: list[str], mode: str, option_names: Sequence[str]
) -> None:
    """Exit with a usage error if `arguments` contain any of `option_names`, which `mode` would ignore."""
    # argparse applies a default only to a missing attribute, so an option that is still [] was not given.
    args = parser.parse_intermixed_args(arguments, argparse.Namespace(**{name: [] for name in option_names}))
    for name in option_names:
        if getattr(args, name) != []:
            parser.error(f"--{name.replace('_', '-')} is not used with {mode}")


def make_range_type(minimum: float, maximum: float, number_type: type = int) -> Callable[[str], float]:
    """Make an argparse type that accepts a number from `minimum` to `maximum`, inclusive."""

    def parse_number(text: str) -> float:
        value = number_type(text)
        if not minimum <= value <= maximum:
            raise argparse.ArgumentTypeError(f"{text} is not between {minimum} and {maximum}")
        return value

    parse_number.__name__ = number_type.__name__  # argparse prints it, as in "invalid int value".
    return parse_number
