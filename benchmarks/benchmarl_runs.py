"""MAPPO under BenchMARL: whether it learns on a compiled world, and how long an iteration takes.

    .venv-oldest/bin/python -m benchmarks.benchmarl_runs [learning] [speed]

`make test-oldest` builds that environment.
"""

import contextlib
import io
import statistics
import sys
import tempfile
import time
import warnings

import torch
from benchmarl.algorithms import MappoConfig
from benchmarl.environments import VmasTask
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models import MlpConfig

from marl_envs import to_benchmarl

ROWS, LIMIT = 600, 25
FRAMES = ROWS * LIMIT  # in an iteration


class Log(Callback):
    def on_setup(self):
        self.returns, self.seconds = [], {"collection": [], "iteration": []}
        self.start = time.perf_counter()

    def on_batch_collected(self, batch):
        self.seconds["collection"].append(time.perf_counter() - self.start)
        self.returns.append(self.experiment.mean_return)

    def on_train_end(self, training_td, group):
        now = time.perf_counter()
        self.seconds["iteration"].append(now - self.start)
        self.start = now


def train(task, iterations):
    config, model, log = ExperimentConfig.get_from_yaml(), MlpConfig.get_from_yaml(), Log()
    model.num_cells = [64, 64]
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stderr(io.StringIO()),  # its progress bar
    ):
        vars(config).update(
            prefer_continuous_actions=False,
            lr=2e-3,
            gamma=0.9,
            max_n_frames=iterations * FRAMES,
            on_policy_collected_frames_per_batch=FRAMES,
            on_policy_n_envs_per_worker=ROWS,
            on_policy_n_minibatch_iters=3,
            on_policy_minibatch_size=1500,
            evaluation=False,
            loggers=[],
            create_json=False,
            save_folder=folder,
        )
        Experiment(task, MappoConfig.get_from_yaml(), model, 0, config, callbacks=[log]).run()
    return log


def learning():
    returns = train(to_benchmarl("mpe/simple_spread"), 20).returns
    print("| frames trained on | an agent's mean return on mpe/simple_spread |\n|---|---|")
    for at in 0, 4, 9, 14, 19:
        print(f"| {at * FRAMES:,} | {returns[at]:.1f} |")


def speed():
    options = {"max_steps": LIMIT, "n_agents": 3}
    tasks = {
        "BenchMARL's VmasTask.SIMPLE_SPREAD": VmasTask.SIMPLE_SPREAD.get_task(options),
        'to_benchmarl("vmas/simple_spread")': to_benchmarl("vmas/simple_spread", **options),
        'to_benchmarl("mpe/simple_spread")': to_benchmarl("mpe/simple_spread"),
    }
    print(f"| task | collecting {FRAMES:,} frames | with the update |\n|---|---|---|")
    for name, task in tasks.items():
        seconds = train(task, 4).seconds.values()
        print("|", " | ".join([name, *(f"{statistics.median(x[1:]):.2f} s" for x in seconds)]), "|")


if __name__ == "__main__":
    torch.set_num_threads(1)
    runs = {"learning": learning, "speed": speed}
    if not runs.keys() >= set(sys.argv[1:]):
        sys.exit(f"Choose from: {', '.join(runs)}.")
    for name in sys.argv[1:] or runs:
        runs[name]()
