"""Transforms that follow lives."""

from marl_envs import transforms as t


class Oldest(t.AgentTransform):
    def on_reset(self, agents):
        return {"_sum": agents["observation"] + 100, "sum": agents["observation"]}

    def on_step(self, agents, last):
        total = last["_sum"] + agents["observation"]
        return {"_sum": total, "sum": total - 100, "reward": agents["reward"] - 3}


def everything():
    return [
        t.InitTracker(),
        t.StepCounter(4),
        t.NormalizeObservation(),
        t.FrameStack(3),
        t.PreviousAction(),
        t.AgentId(),
        t.LifeId(),
        t.NormalizeReward(),
        t.RewardSum(),
    ]
