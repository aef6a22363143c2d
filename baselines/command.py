"""The command line of a baseline."""

import argparse
import ast
import sys
from dataclasses import fields
from functools import partial
from pathlib import Path

import torch

from baselines.runs import CHECKPOINT, Learner, describe, load, start, train
from baselines.team import at_random
from marl_envs import InputError


def _option(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write it as NAME=VALUE; got {text!r}")
    if name in ("seed", "device", "num_envs", "num_workers", "batch_size"):
        raise argparse.ArgumentTypeError(
            f"{name} is the run's to set, by --seed, --device and --rows, in one process"
        )
    try:
        is_word = value.lower() in ("true", "false", "none")
        return name, ast.literal_eval(value.capitalize() if is_word else value)
    except (ValueError, SyntaxError):
        return name, value


def _parser(kind: type[Learner]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=kind.__doc__, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    add("env", nargs="?", help="an id, such as lbf/8x8-2p-2f-coop")
    add("--option", type=_option, action="append", default=[], help="NAME=VALUE, for the env")
    add("--out", type=Path, help="the run's folder (build/runs/ALGORITHM/ID/SEED)")
    add("--resume", type=Path, metavar="FOLDER", help="go on with that run, with its settings")
    add("--episodes", type=int, default=1000, help="to evaluate at the end (1000)")
    add("--threads", type=int, default=1, help="within each of torch's operations (1)")
    for own in fields(kind.Settings):
        if own.metadata:
            presets = [f"{x}: {y[own.name]}" for x, y in kind.presets.items() if own.name in y]
            meaning = f"{own.metadata['help']} ({'; '.join([repr(own.default), *presets])})"
            flag = f"--{own.name.replace('_', '-')}"
            if own.type is bool:
                add(flag, help=meaning, action=argparse.BooleanOptionalAction)
            else:
                add(flag, help=meaning, type=own.type)
    return parser


def command(kind: type[Learner], words: list[str] | None = None) -> None:
    parser = _parser(kind)
    given = vars(parser.parse_args(words))
    options, episodes, threads = (given.pop(name) for name in ("option", "episodes", "threads"))
    if episodes < 2 or threads < 1:
        parser.error("--episodes must be 2 or more, and --threads 1 or more.")
    if given.get("device", "cpu").partition(":")[0] not in ("cpu", "cuda"):
        parser.error("--device must be cpu, cuda, or one card, such as cuda:1.")
    torch.set_num_threads(threads)
    try:
        learner, folder = (
            _resume(kind, given, options) if "resume" in given else _begin(kind, given, options)
        )
        _report(learner, episodes, folder)
    except (InputError, OSError) as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


def _begin(kind: type[Learner], given: dict, options: list) -> tuple[Learner, Path]:
    if "env" not in given:
        raise InputError("Give an env's id, or --resume.")
    folder = given.pop("out", None)
    settings = kind.settings_for(**given, options=dict(options))
    folder = folder or Path("build/runs", kind.__name__.lower(), settings.env, str(settings.seed))
    if (folder / CHECKPOINT).exists():
        raise InputError(f"{folder} has a run already. Give another --out, or --resume {folder}.")
    with settings.make_env(settings.rows, settings.seed) as env:
        learner = start(kind, settings, env)
        train(learner, env, folder)
    print(f"The log and the checkpoint are in {folder}.")
    return learner, folder


def _resume(kind: type[Learner], given: dict, options: list) -> tuple[Learner, Path]:
    folder, device = given.pop("resume"), given.pop("device", "cpu")
    if given or options:
        raise InputError(
            "A resumed run keeps its settings. It takes only --device, --threads and --episodes."
        )
    learner = load(folder, [kind], device)
    if not learner.finished:
        seed = learner.settings.seed + learner.frames  # so as not to replay the first starts
        torch.manual_seed(seed)
        with learner.settings.make_env(learner.settings.rows, seed) as env:
            train(learner, env, folder)
    return learner, folder


def _report(learner: Learner, episodes: int, folder: Path) -> None:
    lines = [f"After {learner.frames:,} frames, over {episodes:,} episodes (95% intervals):"]
    acts = {"random": at_random, "exploring": learner.act}
    for name, act in {**acts, "greedy": partial(learner.act, greedy=True)}.items():
        torch.manual_seed(learner.settings.seed)  # so that a checkpoint gives these figures again
        lines.append(f"  {name}: {describe(learner.evaluate(act, episodes))}")
    print(text := "\n".join(lines))
    (folder / "evaluation.txt").write_text(f"{text}\n", encoding="utf-8")
