"""A small policy."""

import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import ProbabilisticActor

SEEN = ("agents", "observation")


def actor(seen=SEEN, action=("agents", "action")):
    logits = (*seen[:-1], "logits")
    return ProbabilisticActor(
        TensorDictModule(nn.Linear(1, 2), [seen], [logits]),
        in_keys={"logits": logits},
        out_keys=[action],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
