"""What surrounds a learner: its settings, the loop, the log, checkpoints and the evaluation."""

import csv
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import ClassVar, TextIO

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase
from tqdm import tqdm

import marl_envs
from baselines.parts import Scale
from baselines.team import Act, Player, Team, View
from marl_envs import InputError

WARM_UP_STEPS, EVALUATION_SEED, SECONDS_A_CHECKPOINT = 64, 1_000_000, 30
CHECKPOINT = "checkpoint.pt"
RECENT = 500  # So many of the latest episodes must reach the target.


def setting(default, meaning: str, least: float = 0, most: float = math.inf):
    return field(default=default, metadata={"help": meaning, "range": (least, most)})


@dataclass(frozen=True, kw_only=True)
class Run:
    """The settings that every baseline has. Each is a flag of the command."""

    env: str
    options: dict = field(default_factory=dict)
    group: str = setting("", "the group that learns, if not the first")
    seed: int = setting(0, "for the env and the networks")
    device: str = setting("cpu", "for the env and the networks")
    frames: int = setting(2_000_000, "steps of single rows, in all", 1)
    target: float = setting(math.inf, "stop at this share of wins, or else team return", -math.inf)
    rows: int = setting(256, "copies of the env", 1)
    steps: int = setting(32, "of each row, between updates", 1)
    gamma: float = setting(0.99, "the discount", 0, 1)
    width: int = setting(64, "of the hidden layers", 1)
    agent_ids: bool = setting(True, "tell the shared network which agent it is")
    shaping: float = setting(0.0, "the weight of info's shaped_reward; it fades to 0 by half time")

    def __post_init__(self) -> None:
        for own in fields(self):
            value, (least, most) = getattr(self, own.name), own.metadata.get("range", (0, 0))
            if own.type in (int, float) and not least <= value <= most:
                bounds = f"{least} or more" if most == math.inf else f"from {least} to {most}"
                raise InputError(f"{own.name} must be {bounds}; got {value}.")

    def make_env(self, rows: int, seed: int) -> EnvBase:
        return marl_envs.make(self.env, rows, seed=seed, device=self.device, **self.options)


class Learner(nn.Module):
    """A subclass has the networks, an `optimizer`, `act` and `update`."""

    Settings: type[Run]
    presets: ClassVar[dict[str, dict]] = {}  # settings by an id's family
    optimizer: torch.optim.Optimizer
    team_reward = True

    def __init__(self, team: Team, settings: Run) -> None:
        super().__init__()
        self.team, self.settings = team, settings
        self.frames, self.reached_target = 0, False
        self.scale_observation = Scale(team.observation_size)
        self.scale_state = Scale(team.state_size)

    @classmethod
    def settings_for(cls, env: str, **given) -> Run:
        return cls.Settings(env=env, **cls.presets.get(env.partition("/")[0], {}) | given)

    @property
    def progress(self) -> float:
        return self.frames / self.settings.frames

    @property
    def finished(self) -> bool:
        return self.reached_target or self.progress >= 1

    def act(self, view: View, memory: Tensor | None, greedy: bool = False):
        """An `Act`. It explores, unless it is `greedy`."""
        raise NotImplementedError

    def update(self, steps: TensorDictBase) -> dict[str, Tensor]:
        """Learn from the result of `Player.play`. Returns figures for the log."""
        raise NotImplementedError

    def scaled(self, view: TensorDictBase) -> TensorDictBase:
        seen, state = self.scale_observation(view["observation"]), self.scale_state(view["state"])
        return view.copy().update({"observation": seen, "state": state})

    def evaluate(self, act: Act, episodes: int) -> TensorDictBase:
        """The figures of so many new episodes, which are the same ones for every `act`."""
        with self.settings.make_env(episodes, EVALUATION_SEED) as env:
            return Player(env, self.team, self.team_reward).first_episodes(act)

    def save(self, folder: Path) -> None:
        saved = {"kind": type(self).__name__, "settings": asdict(self.settings)}
        saved |= {"weights": self.state_dict(), "optimizer": self.optimizer.state_dict()}
        unfinished = folder / "checkpoint.tmp"  # so that an interruption spoils no checkpoint
        saved |= {"frames": self.frames, "reached_target": self.reached_target}
        torch.save(saved, unfinished)
        unfinished.replace(folder / CHECKPOINT)


def load(folder: Path | str, kinds: list[type[Learner]], device: str = "cpu") -> Learner:
    """The learner in a run's folder, which must be one of `kinds`."""
    path, by_name = Path(folder, CHECKPOINT), {kind.__name__: kind for kind in kinds}
    if not path.is_file():
        raise InputError(f"There is no {path}. Give the folder of a run.")
    saved = torch.load(path, map_location=device)
    if saved["kind"] not in by_name:
        raise InputError(f"{folder} has a run of {saved['kind']}, not of {' or '.join(by_name)}.")
    kind = by_name[saved["kind"]]
    settings = kind.Settings(**saved["settings"] | {"device": device})
    with settings.make_env(1, settings.seed) as env:
        learner = kind(Team(env, settings.group), settings)
    learner.load_state_dict(saved["weights"])
    learner.optimizer.load_state_dict(saved["optimizer"])
    learner.frames, learner.reached_target = saved["frames"], saved.get("reached_target", False)
    return learner


def start(kind: type[Learner], settings: Run, env: EnvBase) -> Learner:
    """A new learner, whose inputs are scaled by what an untrained one meets."""
    torch.manual_seed(settings.seed)
    learner = kind(Team(env, settings.group), settings)
    shaped = learner.team.group, "info", "shaped_reward"
    if settings.shaping and shaped not in env.observation_keys:
        raise InputError(f"{settings.env} has no shaped_reward in its info. Leave shaping at 0.")
    if "shaping" in settings.options:
        raise InputError("The env's own shaping would not fade out as a run's does. Use --shaping.")
    steps = Player(env, learner.team, team_reward=False).play(learner.act, WARM_UP_STEPS)
    seen, rewards = steps["now"], steps["reward"]
    summed = learner.team_reward and "reward" not in env.reward_keys
    if summed and rewards.any() and not rewards.sum(-1).any():
        raise InputError(
            f"The agents of {settings.env} play against each other, so their team's reward is "
            "always 0. Use MAPPO with --no-team-reward."
        )
    learner.scale_observation.fit(seen["observation"][seen["alive"]])
    learner.scale_state.fit(seen["state"].flatten(0, 1))
    return learner


class RecentScores:
    """Takes episodes by when they began. The latest to end are often only the quick successes."""

    def __init__(self) -> None:
        self.time, self.starts, self.scores = 0, torch.zeros(0).long(), torch.zeros(0)

    def mean_after(self, steps: TensorDictBase) -> float:
        """Of the latest episodes that began before any that still runs. NaN if they are few."""
        episode, ended = steps["episode"].cpu(), steps["ended"].cpu()
        starts = self.time + torch.arange(1, len(steps) + 1)[:, None] - episode["length"].long()
        self.time += len(steps)
        self.starts = torch.cat([self.starts, starts[ended]])
        self.scores = torch.cat([self.scores, episode.get("won", episode["team_return"])[ended]])
        oldest_running = starts[-1].masked_fill(ended[-1], self.time).min()
        settled = self.starts[self.starts < oldest_running]
        if len(settled) < RECENT:
            return math.nan
        kept = self.starts >= settled.topk(RECENT).values[-1]
        self.starts, self.scores = self.starts[kept], self.scores[kept]
        return self.scores[self.starts < oldest_running].mean().item()


def iterations(learner: Learner, env: EnvBase) -> Iterator[dict[str, float]]:
    """Plays and learns, until the frames are spent or the target is reached.

    Yields a line of the log for each update. An episode's figure is NaN if none ended.
    """
    settings, player = learner.settings, Player(env, learner.team, learner.team_reward)
    recent = RecentScores()
    while not learner.finished:
        shaping = settings.shaping * max(0.0, 1 - 2 * learner.progress)
        steps = player.play(learner.act, settings.steps, shaping)
        ended = steps["episode"][steps["ended"]]
        figures = {**{name: x.mean() for name, x in ended.items()}, **learner.update(steps)}
        learner.frames += steps.numel()
        line = {name: float(x) for name, x in figures.items()}
        learner.reached_target = recent.mean_after(steps) >= settings.target
        yield {"frames": learner.frames, "episodes": len(ended), **line}


def train(learner: Learner, env: EnvBase, folder: Path) -> None:
    """Writes `log.csv` and `checkpoint.pt`. A resumed run drops the lines after its checkpoint."""
    log, earlier = folder / "log.csv", []
    if learner.frames and log.exists():
        lines = csv.DictReader(log.read_text().splitlines())
        earlier = [x for x in lines if x["seconds"] and int(x["frames"]) <= learner.frames]
    folder.mkdir(parents=True, exist_ok=True)
    saved = time.perf_counter()
    began = saved - (float(earlier[-1]["seconds"]) if earlier else 0)
    total = learner.settings.frames
    bar = tqdm(initial=learner.frames, total=total, unit=" frames", unit_scale=True, disable=None)
    with bar, log.open("w", newline="", buffering=1) as file, _saving(learner, folder):
        for line in earlier:
            _append(file, line)
        for line in iterations(learner, env):
            _append(file, {**line, "seconds": round(time.perf_counter() - began, 2)})
            if line["episodes"]:
                bar.set_postfix({x: line[x] for x in ("team_return", "won") if x in line}, False)
            bar.update(line["frames"] - bar.n)
            if time.perf_counter() - saved > SECONDS_A_CHECKPOINT:
                learner.save(folder)
                saved = time.perf_counter()


def _append(file: TextIO, line: dict) -> None:
    writer = csv.DictWriter(file, line)
    if not file.tell():
        writer.writeheader()
    writer.writerow(line)


@contextmanager
def _saving(learner: Learner, folder: Path) -> Iterator[None]:
    """At the end, on Ctrl-C, and on the signal with which a scheduler stops a job."""
    if gets_signals := threading.current_thread() is threading.main_thread():
        handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        learner.save(folder)
        tqdm.write(f"Stopped. Go on with --resume {folder}.")
        raise
    finally:
        if gets_signals:
            signal.signal(signal.SIGTERM, handler)
    learner.save(folder)


def mean_and_margin(samples: Tensor) -> tuple[float, float]:
    """The margin is half of the 95% interval, for some dozens of samples or more."""
    return samples.mean().item(), 1.96 * samples.std().item() / math.sqrt(len(samples))


def describe(episodes: dict[str, Tensor] | TensorDictBase) -> str:
    figures = {name: mean_and_margin(x) for name, x in episodes.items()}
    return ", ".join(f"{x} {mean:.4g} ± {margin:.2g}" for x, (mean, margin) in figures.items())
