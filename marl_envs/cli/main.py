"""Reads the command line. Nothing slow is imported until a command needs it."""

from __future__ import annotations

import argparse
import errno
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, NoReturn

from marl_envs import limits
from marl_envs.cli.check import check
from marl_envs.cli.output import alone_on_stdout
from marl_envs.cli.saved import check_target
from marl_envs.cli.targets import Target
from marl_envs.core.errors import ContractError, InputError, WorkerError, suggest
from marl_envs.extras import require
from marl_envs.registry import list_envs
from marl_envs.viz.files import TIMELINE_SUFFIXES, PictureFile
from marl_envs.viz.gif import FASTEST_FPS, LARGEST_SIZE, SLOWEST_FPS

_TARGET = "an id from 'marl-envs list', a Gymnasium id, or your own module:factory or file.py:Class"
_OPTION = "one of the env's own options, such as N=5; may be given several times"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See '{self.prog} --help'.")


def _at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        try:
            value = (
                float(text.replace(",", "")) if "e" in text.lower() else int(text.replace(",", ""))
            )
        except ValueError:
            value = least - 1
        if not (least <= value < 2**63 and value == int(value)):
            raise argparse.ArgumentTypeError(f"needs a whole number, {least} or more; got {text!r}")
        return int(value)

    return number


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("needs the name of a folder")
    return Path(os.path.expanduser(text))


def _frame_rate(text: str) -> float:
    with suppress(ValueError):
        if SLOWEST_FPS <= float(text) <= FASTEST_FPS:
            return float(text)
    raise argparse.ArgumentTypeError(
        f"needs a number from {SLOWEST_FPS} to {FASTEST_FPS}; got {text!r}"
    )


def _parsers() -> tuple[_Parser, dict[str, tuple[_Parser, list[str]]]]:
    """The parser, and each command's own with its option names."""
    parser = _Parser(prog="marl-envs", description="Batched multi-agent environments for TorchRL.")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    commands: dict[str, tuple[_Parser, list[str]]] = {}

    def command(name: str, summary: str) -> Callable[..., None]:
        own = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        commands[name] = own, ["--help"]

        def add(option: str, text: str, least: int | None = None, **settings: Any) -> None:
            if least is not None:
                settings.update(type=_at_least(least), metavar="N")
            if settings.get("default") is not None:
                text += " (default: %(default)s)"
            own.add_argument(option, help=text, **settings)
            commands[name][1].append(option)

        return add

    command("list", "List the env ids.")
    add = command("run", "Collect experience with a random policy, and print a summary.")
    add("id", _TARGET, metavar="ID")
    add(
        "--envs",
        "rows in all, shared by the workers (default: 32, or a multiple of the workers)",
        1,
    )
    add("--workers", "worker processes; 0 runs in this one", 0, default=0)
    add("--frames", "steps of single rows, rounded up to whole steps (default: 10000)", 1)
    add("--episodes", "in place of --frames: play exactly this many, and evaluate them", 1)
    add("--out", "with --episodes: save them in this folder", type=_path, metavar="DIR")
    add("--timeline", "draw rows against time, with episodes and lives", metavar="FILE.png")
    add("--force", "let --out and --timeline replace what is there", action="store_true")
    add("--max-steps", "truncate episodes at this length", 1)
    add("--seed", "seed the env and the policy", 0)
    add("--json", "print the summary as JSON", action="store_true")
    add("--device", "where the env runs, such as cuda or cuda:1 (default: the CPU)")
    add("--option", _OPTION, action="append", metavar="NAME=VALUE")
    add = command("render", "Play one row at random, and save it as a GIF. Needs no display.")
    add("id", _TARGET, metavar="ID")
    add("--out", "the file to write", required=True, metavar="FILE.gif")
    add("--force", "replace the file if it exists", action="store_true")
    add("--steps", "steps to play, through as many episodes as they take", 1, default=100)
    add("--max-steps", "truncate episodes at this length", 1)
    add("--seed", "seed the env and the policy", 0)
    add("--fps", "frames a second", type=_frame_rate, default=10, metavar="X")
    add("--size", "pixels along the longer side (default: as the env draws)", 16)
    add("--option", _OPTION, action="append", metavar="NAME=VALUE")
    add = command("check", "Test an env's behaviour against the rules.")
    add("target", _TARGET, metavar="ID_OR_MODULE:FACTORY")
    add("--envs", "rows, for an id", 1, default=4)
    add("--max-steps", "the time limit, for an id", 1, default=20)
    add("--option", _OPTION, action="append", metavar="NAME=VALUE")
    return parser, commands


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser, commands = _parsers()
    if not words:
        parser.print_help()
        parser.exit()
    if words[0] not in (*commands, "-h", "--help"):
        hint = suggest(words[0], [*commands, "--help"], cutoff=0)
        raise InputError(f"Unknown command {words[0]!r}. {hint}")
    options = commands[words[0]][1] if words[0] in commands else ["--help"]
    for word in words[1:]:
        name = word.partition("=")[0]
        if name.startswith("-") and name not in (*options, "-h") and not name[1:2].isdigit():
            known = [option for option in options if option.startswith("-")]
            raise InputError(f"Unknown option {name!r}. {suggest(name, known, cutoff=0)}")
    return parser.parse_args(words)


def _dispatch(args: argparse.Namespace) -> None:
    if args.command == "list":
        print("\n".join(list_envs()))
        return
    if args.command == "check":
        check(Target.of(args.target, args.option), args)
        return
    target = Target.of(args.id, args.option)
    if args.command == "render":
        if args.size and args.size > LARGEST_SIZE:
            raise InputError(f"--size must be {LARGEST_SIZE} or less; got {args.size}.")
        limits.FRAMES.check(args.steps)
        from marl_envs.cli.render import render

        render(target, args)
        return
    limits.ROWS.check(args.envs or 0)
    limits.WORKERS.check(args.workers)
    limits.EPISODES.check(args.episodes or 0)
    if args.frames and args.episodes:
        raise InputError("Give either --frames or --episodes, and not both.")
    if args.out and not args.episodes:
        raise InputError("--out saves whole episodes; add --episodes N.")
    if args.timeline is not None:
        args.timeline = PictureFile(args.timeline, TIMELINE_SUFFIXES, args.force)
        if args.out and args.timeline.path.resolve().is_relative_to(args.out.resolve()):
            raise InputError("The folder of --out is for the episodes. Put --timeline outside it.")
        require("matplotlib", "viz")
    if args.out is not None:
        check_target(args.out, args.force)
    from marl_envs.cli.run import run

    run(target, args)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = _parse(sys.argv[1:] if argv is None else argv)
        with alone_on_stdout() if getattr(args, "json", False) else nullcontext() as args.output:
            _dispatch(args)
        sys.stdout.flush()
    except InputError as error:
        print(f"marl-envs: {error}", file=sys.stderr)
        return 2
    except (ContractError, WorkerError) as error:
        print(f"marl-envs: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `marl-envs list | head`.
        _drop_output()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        print(
            f"marl-envs: Can't write {error.filename or 'the output'}: {error.strerror}.",
            file=sys.stderr,
        )
        _drop_output()
        return 2
    return 0


def _drop_output() -> None:
    """Or Python would fail to write it once more as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
