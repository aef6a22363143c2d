"""`to_benchmarl`, under BenchMARL itself. `make test-oldest` has the environment that it needs."""

import json
import pickle

import pytest
import torch
from support import Walk, flat
from support.unlike_env import Unlike
from torchrl.envs import TransformedEnv, check_env_specs

import marl_envs
from marl_envs import InputError, make, to_benchmarl
from marl_envs.testing import CountingEnv

pytest.importorskip("benchmarl", reason="BenchMARL needs TorchRL 0.11: see `make test-oldest`")

from benchmarl.algorithms import IppoConfig, MappoConfig, MasacConfig, QmixConfig
from benchmarl.environments import TaskClass
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models import GruConfig, MlpConfig

# BenchMARL's own use of TorchRL 0.11.
pytestmark = pytest.mark.filterwarnings(
    "ignore:SyncDataCollector has been deprecated",
    "ignore:The default behavior of TransformedEnv",
    "ignore:.*weights? ?[uU]pdat",
    "ignore:size_average and reduce args",
)


def dying(num_envs, max_steps=None):
    lengths = [3 + row % 3 for row in range(num_envs)]
    return CountingEnv(lengths, 3, lifetimes=[1, 2, 9], max_steps=max_steps)


@pytest.fixture(autouse=True)
def _own_ids(monkeypatch):
    monkeypatch.setattr(marl_envs.registry, "_REGISTERED", {})
    marl_envs.register("test/dying", dying)
    marl_envs.register("test/walk", lambda batch_size: Walk(batch_size))
    marl_envs.register("test/unlike", lambda num_envs: Unlike([3] * num_envs))


class Keep(Callback):
    def on_setup(self):
        self.batches, self.evaluations, self.losses = [], [], []

    def on_batch_collected(self, batch):
        self.batches.append(batch.clone())

    def on_train_end(self, training_td, group):
        self.losses.append(training_td)

    def on_evaluation_end(self, rollouts):
        self.evaluations.append(rollouts)

    def __reduce__(self):
        return Keep, ()


def experiment(task, algorithm, folder, model=MlpConfig, **settings):
    config = ExperimentConfig.get_from_yaml()
    small = {
        "max_n_frames": 96,
        "on_policy_collected_frames_per_batch": 48,
        "on_policy_n_envs_per_worker": 4,
        "on_policy_n_minibatch_iters": 1,
        "on_policy_minibatch_size": 24,
        "off_policy_collected_frames_per_batch": 48,
        "off_policy_n_envs_per_worker": 4,
        "off_policy_n_optimizer_steps": 2,
        "off_policy_train_batch_size": 16,
        "off_policy_memory_size": 200,
        "evaluation_interval": 48,
        "evaluation_episodes": 3,
        "loggers": [],
        "render": False,
        "save_folder": str(folder),
    }
    vars(config).update(small | settings)
    return Experiment(
        task, algorithm.get_from_yaml(), model.get_from_yaml(), 0, config, callbacks=[Keep()]
    )


def weights(run):
    return [x.detach().clone() for x in run.policy.parameters()]


@pytest.mark.parametrize(
    ("id", "options", "algorithm", "model"),
    [
        ("mpe/simple_spread", {"max_steps": 5}, MappoConfig, MlpConfig),
        ("mpe/simple_spread", {"max_steps": 5}, IppoConfig, GruConfig),
        ("mpe/simple_spread", {"max_steps": 5}, QmixConfig, MlpConfig),
        ("mpe/simple_spread", {"max_steps": 5}, MasacConfig, MlpConfig),
        ("vmas/simple_tag", {"max_steps": 5}, MasacConfig, MlpConfig),
        ("vmas/balance", {"max_steps": 5, "num_workers": 2}, QmixConfig, MlpConfig),
        ("games/connect_four", {"max_steps": 9}, MappoConfig, MlpConfig),
        ("gymnasium/CartPole-v1", {"max_steps": 5}, IppoConfig, MlpConfig),
        ("test/dying", {"max_steps": 5}, QmixConfig, MlpConfig),
    ],
)
def test_it_trains_and_evaluates(id, options, algorithm, model, tmp_path):
    run = experiment(to_benchmarl(id, **options), algorithm, tmp_path, model)
    before, (kept,) = weights(run), run.callbacks
    run.run()
    assert len(kept.batches) == len(kept.evaluations) == 2
    assert all(x.isfinite().all() for loss in kept.losses for x in loss.values())
    assert any((old != new).any() for old, new in zip(before, weights(run), strict=True))
    (record,) = tmp_path.glob("*/*.json")
    assert id.replace("/", "_").lower() in json.loads(record.read_text())["marl_envs"]


def test_it_is_given_true_deaths_endings_and_returns(tmp_path):
    run = experiment(to_benchmarl("test/dying", max_steps=4), MappoConfig, tmp_path)
    run.run()
    (kept,) = run.callbacks
    after = torch.cat(kept.batches, 1)["next"]
    for row, length in enumerate([3, 4, 4, 3]):
        assert flat(after[row], "done") == ([0] * (length - 1) + [1]) * (24 // length)
    # Row 2 would go on for 5 steps, so the limit truncates its last agent.
    last = after[2, 3::4]["agents"]
    assert flat(last, "terminated") == [1, 1, 0] * 6 and flat(last, "truncated") == [0, 0, 1] * 6
    assert flat(last, "episode_reward") == [1, 2, 4] * 6
    assert [len(x) for x in kept.evaluations[0]] == [3, 4, 4]


def test_it_renders_and_resumes(tmp_path):
    task = to_benchmarl("mpe/simple_spread", max_steps=4)
    settings = {"render": True, "checkpoint_at_end": True, "max_n_frames": 48}
    run, videos = experiment(task, MappoConfig, tmp_path, **settings), []
    log = run.logger.log_evaluation
    run.logger.log_evaluation = lambda *a, **k: videos.append(k["video_frames"]) or log(*a, **k)
    run.run()
    first, *_, last = videos[0]
    assert first.shape[-1] == 3 and (first != last).any()

    (checkpoint,) = tmp_path.glob("*/checkpoints/*.pt")
    again = Experiment.reload_from_file(str(checkpoint), {"max_n_frames": 96})
    assert again.task == task and again.total_frames == 48
    assert all(map(torch.equal, weights(run), weights(again)))
    again.run()
    assert again.total_frames == 96 and len(again.callbacks[0].batches) == 1


@pytest.mark.parametrize(
    ("id", "groups", "limit", "kinds"),
    [
        ("mpe/simple_spread", {"agent": 3}, 25, (True, True)),
        ("test/unlike", {"agents": 2}, 1000, (False, True)),
        ("vmas/simple_tag", {"adversary": 3, "agent": 1}, 100, (True, True)),
        ("gymnasium/Pendulum-v1", {"agent": 1}, 1000, (True, False)),
        ("gymnasium/FrozenLake-v1", {"agent": 1}, 1000, (False, True)),
        ("test/walk", {"walkers": 3}, 1000, (False, True)),
    ],
)
def test_a_task_describes_its_env(id, groups, limit, kinds):
    task = pickle.loads(pickle.dumps(to_benchmarl(id)))
    assert isinstance(task, TaskClass)
    assert (task.supports_continuous_actions(), task.supports_discrete_actions()) == kinds
    env = TransformedEnv(task.get_env_fun(3, kinds[0], 0, "cpu")())
    check_env_specs(env)
    assert {name: len(agents) for name, agents in task.group_map(env).items()} == groups
    assert task.max_steps(env) == limit
    seen = task.observation_spec(env)
    assert set(seen.keys(True, True)) == {(name, "observation") for name in groups}
    for name, count in groups.items():
        assert seen[name, "observation"].dtype == torch.float32
        assert seen[name, "observation"].shape[:-1] == (count,)
        assert task.action_spec(env)[name, "action"].shape[0] == count
    env.close()


def test_the_task_plays_as_the_env_does():
    task = to_benchmarl("gymnasium/Pendulum-v1", max_steps=3)
    torques = torch.linspace(-4, 4, 14).view(7, 2, 1)
    with task.get_env_fun(2, True, 5, "cpu")() as env:
        pushes = iter(torques)
        policy = lambda td: td.set(("agent", "action"), next(pushes)[:, None])  # noqa: E731
        got = env.rollout(7, policy, break_when_any_done=False)["next"]
    with make("gymnasium/Pendulum-v1", 2, seed=5, max_steps=3) as env:
        expected = env.rollout(7, actions=torques.clamp(-2, 2), break_when_any_done=False)["next"]
    for name in "observation", "reward":
        assert torch.equal(got["agent", name][:, :, 0], expected[name].float())
    assert torch.equal(got["truncated"], expected["truncated"])


def test_a_kind_of_action_that_was_asked_for_is_kept():
    task = to_benchmarl("mpe/simple_spread", continuous_actions=False)
    assert task.supports_discrete_actions() and not task.supports_continuous_actions()
    task.config["continuous_actions"] = True
    assert task.supports_continuous_actions() and not task.supports_discrete_actions()


@pytest.mark.parametrize(
    ("id", "options", "message"),
    [
        ("mpe/simple_sprad", {}, "Did you mean 'mpe/simple_spread'"),
        ("mpe/simple_spread", {"agents": 2}, "has no option 'agents'"),
        ("mpe/simple_spread", {"num_envs": 2}, "on_policy_n_envs_per_worker"),
        (
            "vmas/balance",
            {"continuous_actions": False, "multidiscrete_actions": True},
            "one choice",
        ),
    ],
)
def test_bad_arguments_are_refused_at_once(id, options, message):
    with pytest.raises(InputError, match=message):
        to_benchmarl(id, **options)
