"""The exports over `mpe/simple_spread`, against the env itself."""

from benchmarks.timing import Result, duration, in_turns, stepper
from marl_envs import make, to_gymnasium, to_sb3

ROWS = 1_024


def spread():
    return make("mpe/simple_spread", ROWS, seed=0)


def exported_stepper(env, actions):
    env.reset()
    return lambda: env.step(actions)


def gymnasium_speed():
    """Filler steps don't count as steps."""
    envs = {mode: to_gymnasium(spread(), mode) for mode in ("SAME_STEP", "NEXT_STEP")}
    calls = (exported_stepper(env, env.action_space.sample()) for env in envs.values())
    native, same_step, next_step = in_turns(stepper(spread()), *calls)
    length = len(make("mpe/simple_spread").rollout(1_000)[0])
    for mode, time in zip(envs, (same_step, next_step * (length + 1) / length), strict=True):
        figures = f"exported {duration(time)}, native {duration(native)}"
        yield Result(f"to_gymnasium in {mode} mode, {ROWS:,} rows", figures, native / time, 0.7)


def sb3_speed():
    """The bound is a native step, and the making of the infos that SB3 asks for and no more."""
    env = to_sb3(spread())
    count, seen, steps = env.num_envs, env.reset(), 0
    length = len(make("mpe/simple_spread").rollout(1_000)[0])

    def bare_infos():
        nonlocal steps
        infos, steps = [{"TimeLimit.truncated": False} for _ in range(count)], steps + 1
        if steps % length == 0:
            for info, last in zip(infos, seen, strict=True):
                info["terminal_observation"], info["TimeLimit.truncated"] = last, True
                info["episode"] = {"r": 0.0, "l": length, "t": 0.0}
        return infos

    actions = to_gymnasium(spread()).action_space.sample()
    native, exported, bare = in_turns(stepper(spread()), exported_stepper(env, actions), bare_infos)
    figures = f"exported {duration(exported)}, native {duration(native)}, infos {duration(bare)}"
    work = f"to_sb3 over a native step and bare infos, {ROWS:,} rows"
    yield Result(work, figures, (native + bare) / exported, 0.8)
