"""One group of an env as plain tensors: what a learner sees, and the steps that it learns from.

All that deaths, respawns, turns and time limits ask of the data is here.
"""

from collections.abc import Callable, Sequence

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Categorical, Composite
from torchrl.envs import EnvBase

from marl_envs import InputError

MOST_STEPS = 10_000  # of an episode that is evaluated
View = dict[str, Tensor]  # While playing, a plain dict is much cheaper than a TensorDict.
# From a view and the memory: "action" with whatever else the learner keeps, and the next memory.
Act = Callable[[View, Tensor | None], tuple[dict[str, Tensor], Tensor | None]]


class Team:
    """The group that learns, by default the first. Any other acts at random."""

    def __init__(self, env: EnvBase, group: str = "") -> None:
        if not env.group_map:
            raise InputError("The baselines need an env with a group of agents, such as lbf/...")
        self.group = group = group or next(iter(env.group_map))
        if group not in env.group_map:
            raise InputError(f"There is no group {group!r}. Choose from: {list(env.group_map)}.")
        action, seen = env.full_action_spec[group, "action"], env.observation_spec[group]
        if type(action) is not Categorical or action.ndim != 2:
            raise InputError(f"The baselines need one discrete action for each agent of {group!r}.")
        if isinstance(seen["observation"], Composite):
            raise InputError(f"The baselines need one tensor as the observation of {group!r}.")
        self.agents, self.actions = action.shape[1], action.n
        self.has_masks = "action_mask" in seen
        self.observation_size = seen["observation"].shape[2:].numel()
        state = env.observation_spec.get("state", None)
        joined = self.agents * self.observation_size
        self.state_size = joined if state is None else state.shape[1:].numel()

    def view(self, data: TensorDictBase, alive: Tensor | None = None) -> View:
        """What networks get. The dead see zeros. With no global state, observations are joined."""
        own, shape = dict(data.get(self.group).items()), (*data.batch_size, self.agents)
        alive = own["alive"].view(shape) if alive is None else alive
        seen = own["observation"].reshape(*shape, -1)
        if not (alive.is_cpu and alive.all()):
            seen = seen.where(alive[..., None], 0)
        legal = own.get("action_mask")
        return {
            "observation": seen,
            "state": data.get("state", seen).reshape(*data.batch_size, -1),
            "alive": alive,
            "acts": alive & own["acting"].view(shape) if "acting" in own else alive,
            "legal": alive.new_ones(*shape, self.actions) if legal is None else legal,
        }


def at_random(view: View, memory: None = None):
    """An `Act` that gives each legal action the same chance."""
    legal = view["legal"]
    return {"action": (torch.rand_like(legal, dtype=torch.float) + 2 * legal).argmax(-1)}, None


class Player:
    """Plays on from one batch of steps to the next.

    With `team_reward`, the group earns as one until its episode ends, so a sacrifice is credited
    with what follows it. Otherwise each agent earns for itself, until its life ends. The team's
    reward is the env's root reward, or else the sum of the agents'.
    """

    def __init__(self, env: EnvBase, team: Team, team_reward: bool) -> None:
        self.env, self.team, self.team_reward = env, team, team_reward
        self.alone = len(env.group_map) == 1  # Otherwise the root's figures may be another's.
        self.data = env.reset()
        self.now = team.view(self.data)
        self.memory: Tensor | None = None
        self.sums = torch.zeros(
            len(self.data), 2, device=env.device
        )  # each row's return and length

    @torch.no_grad()
    def play(self, act: Act, steps: int, shaping: float = 0.0) -> TensorDict:
        """The next steps, as `[time, row]`.

        | key | meaning |
        |---|---|
        | now, after | the views before and after the step; never across a reset |
        | reward, done, terminated, counts | one for the team, or one for each agent |
        | remembers | for each agent, whether the same life goes on |
        | ended, episode | whether the row's episode ended, and its figures so far |
        | action, ... | what `act` gave |
        """
        played, results = zip(*(self._step(act) for _ in range(steps)), strict=True)
        played = _stack(played)
        outcome = self._outcome(played["now"], torch.stack(results), shaping)
        return TensorDict({**played, **outcome}, (steps, len(self.data)))

    def first_episodes(self, act: Act) -> TensorDictBase:
        """The figures of each row's first episode. Those that end first would be a biased lot."""
        waiting, ended = torch.ones_like(self.sums[:, 0], dtype=torch.bool), []
        while waiting.any():
            if len(ended) == MOST_STEPS:
                raise InputError(
                    f"An episode has not ended after {MOST_STEPS:,} steps, so the run can't be "
                    "scored. Train with a limit, such as --option max_steps=100."
                )
            (step,) = self.play(act, 1)
            ended.append(step["episode"][waiting & step["ended"]])
            waiting &= ~step["ended"]
        return torch.cat(ended)

    def _step(self, act: Act) -> tuple[dict, TensorDictBase]:
        """Only what the next action needs. The rest is cheaper for all steps at once."""
        now, group = self.now, self.team.group
        chosen, self.memory = act(now, self.memory)
        data = self.data if self.alone else self.env.rand_action(self.data)
        data.set((group, "action"), chosen["action"])
        step, self.data = self.env.step_and_maybe_reset(data)
        self.now, root = self.team.view(self.data), step.get("next")
        if self.memory is not None:
            self.memory = self.memory * _remembers(now, root[group])[..., None]
        return {"now": now, **chosen}, root

    def _outcome(self, now: View, root: TensorDictBase, shaping: float) -> dict:
        group = self.team.group
        own, counts = root[group], now["alive"]
        reward, done, terminated = (own[x].squeeze(-1) for x in ("reward", "done", "terminated"))
        # Under "next", a time limit clears `alive`. Those agents still have a future to estimate.
        after = self.team.view(root, now["alive"] & ~terminated)
        total = root["reward"] if self.alone and "reward" in root else reward.sum(-1, keepdim=True)
        if self.team_reward:
            reward, done, terminated = total, root["done"], root["terminated"]
            counts = torch.ones_like(done)
            if (group, "spawning") in self.data:  # The team's future includes the newcomers.
                for name, x in after.items():
                    later = torch.cat([now[name][1:], self.now[name][None]])
                    after[name] = x.where(done.view(*root.shape, *[1] * (x.ndim - 2)), later)
        if shaping:
            bonus = own["info", "shaped_reward"].squeeze(-1).where(now["alive"], 0)
            reward = reward + shaping * (bonus.sum(-1, keepdim=True) if self.team_reward else bonus)
        outcome = {"reward": reward, "done": done, "terminated": terminated, "counts": counts}
        views = {"after": after, "remembers": _remembers(now, own)}
        return {**views, **outcome, **self._count(root, total)}

    def _count(self, root: TensorDictBase, rewards: Tensor) -> dict:
        ended, so_far = root["done"].squeeze(-1), []
        gains = torch.cat([rewards, torch.ones_like(rewards)], -1)
        for gain, ends in zip(gains, root["done"], strict=True):
            so_far.append(self.sums + gain)
            self.sums = so_far[-1].masked_fill(ends, 0)
        episode = dict(zip(("team_return", "length"), torch.stack(so_far).unbind(-1), strict=True))
        if self.alone and ("info", "won") in root:
            episode["won"] = root["info", "won"].squeeze(-1).float()
        return {"ended": ended, "episode": episode}


def _remembers(now: View, results: TensorDictBase) -> Tensor:
    return now["alive"] & ~results["done"].squeeze(-1)


def _stack(items: Sequence):
    if isinstance(items[0], Tensor):
        return torch.stack(items)
    return {name: _stack([item[name] for item in items]) for name in items[0]}
