"""Plays a trained policy in our world and in its reference simulator, and prints both scores.

python -m baselines.references FOLDER [--episodes N]

It covers runs of LBF, Overcooked and SMAX with no --option, and needs `lbforaging` or `jaxmarl`.
None of our worlds' rules run on the reference's side, so the scores agree only if the worlds do.
"""

import argparse
from collections.abc import Generator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from baselines.mappo import MAPPO
from baselines.qmix import QMIX
from baselines.runs import Learner, describe, load
from marl_envs import InputError
from marl_envs.worlds.lbf import ids as lbf_ids

# Yields all episodes' observations and masks, is sent their actions, and returns their figures.
Episodes = Generator[tuple[np.ndarray, np.ndarray], np.ndarray, dict[str, np.ndarray]]


def lbf(name: str, count: int) -> Episodes:
    from lbforaging.foraging import ForagingEnv

    given = lbf_ids.read(name).arguments  # It registers only some ids, all with the values below.
    if given["grid_observation"]:
        raise InputError("lbforaging fails with grid observations. Give a run without grid-.")
    given |= {"sight": given["sight"] or max(given["field_size"]), "max_episode_steps": 50}
    levels = {"min_player_level": 1, "max_player_level": 2, "min_food_level": 1}
    envs = [ForagingEnv(**given, **levels, max_food_level=None) for _ in range(count)]
    seen = np.array([env.reset(seed=seed)[0] for seed, env in enumerate(envs)])
    legal, earned = np.zeros((*seen.shape[:2], 6), bool), np.zeros(count)
    playing = dict(enumerate(envs))
    while playing:
        for row, env in playing.items():
            legal[row] = False
            for i, player in enumerate(env.players):
                legal[row, i, [action.value for action in env._valid_actions[player]]] = True
        actions = yield seen, legal
        for row, env in list(playing.items()):
            seen[row], rewards, done, _, _ = env.step(actions[row].tolist())
            earned[row] += sum(rewards)
            if done:
                del playing[row]
    return {"team_return": earned}


def overcooked(name: str, count: int) -> Episodes:
    import jaxmarl

    env = jaxmarl.make("overcooked_v2", layout=name)
    return _jaxmarl(env, count, lambda state: dict.fromkeys(env.agents, np.ones(6)), lambda _: {})


def smax(name: str, count: int) -> Episodes:
    import jaxmarl
    from jaxmarl.environments.smax import map_name_to_scenario

    env = jaxmarl.make("HeuristicEnemySMAX", scenario=map_name_to_scenario(name))

    def outcome(state):
        allies, enemies = np.split(np.array(state.state.unit_alive), [env.num_allies], -1)
        return {"won": allies.any(-1) & ~enemies.any(-1)}

    return _jaxmarl(env, count, env.get_avail_actions, outcome)


def _jaxmarl(env, count: int, masks, outcome) -> Episodes:
    import jax

    def stacked(values):
        return np.stack([values[agent] for agent in env.agents], 1)

    step, masks = jax.jit(jax.vmap(env.step_env)), jax.jit(jax.vmap(masks))
    key, playing, figures = jax.random.PRNGKey(0), np.ones(count, bool), {}
    seen, state = jax.jit(jax.vmap(env.reset))(jax.random.split(key, count))
    earned, key = np.zeros(count), jax.random.PRNGKey(1)
    while playing.any():
        actions = yield stacked(seen), stacked(masks(state)).astype(bool)
        key, own = jax.random.split(key)
        actions = dict(zip(env.agents, actions.T, strict=True))
        seen, state, rewards, done, _ = step(jax.random.split(own, count), state, actions)
        earned += playing * stacked(rewards)[:, 0]
        for name, x in outcome(state).items():
            figures[name] = np.where(playing, x, figures.get(name, x))
        playing &= ~np.array(done["__all__"])
    return {"team_return": earned, **figures}


REFERENCES = {"lbf": lbf, "overcooked": overcooked, "smax": smax}


@torch.no_grad()
def play_in_reference(learner: Learner, episodes: int) -> dict[str, Tensor]:
    """Each episode's figures, with the policy exploring as it did in training."""
    family, _, name = learner.settings.env.partition("/")
    if family not in REFERENCES or learner.settings.options:
        raise InputError(f"The run must be of {', '.join(REFERENCES)}, and have no --option.")
    games, actions, memory = REFERENCES[family](name, episodes), None, None
    while True:
        try:
            seen, legal = map(torch.from_numpy, games.send(actions))
        except StopIteration as end:
            return {name: torch.from_numpy(x).float() for name, x in end.value.items()}
        chosen, memory = learner.act({"observation": seen.flatten(2), "legal": legal}, memory)
        actions = chosen["action"].numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", type=Path, nargs="+", help="of runs of MAPPO or QMIX")
    parser.add_argument("--episodes", type=int, default=1000, help="in each simulator (1000)")
    given = parser.parse_args()
    if given.episodes < 2:
        parser.error("--episodes must be 2 or more.")
    torch.set_num_threads(1)
    for folder in given.folders:
        try:
            learner = load(folder, [MAPPO, QMIX])
            torch.manual_seed(0)
            theirs = play_in_reference(learner, given.episodes)
        except InputError as error:
            parser.error(str(error))
        ours = learner.evaluate(learner.act, given.episodes).select(*theirs)
        print(f"{folder}\n  ours: {describe(ours)}\n  the reference: {describe(theirs)}")


if __name__ == "__main__":
    main()
