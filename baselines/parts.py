"""Layers and tensor operations that both baselines use."""

from collections.abc import Callable
from functools import cache
from multiprocessing.pool import ThreadPool

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from baselines.team import Team

FORBIDDEN = -1e9  # An illegal action's score. It is finite, so that an empty mask gives no NaN.


class Scale(nn.Module):
    """Centres inputs and shrinks the large ones, by statistics that are set once, before training.

    Nothing is magnified: a bit that random play never sets would grow without bound.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("factor", torch.ones(size))

    def fit(self, samples: Tensor) -> None:
        if len(samples):
            deviation, self.mean = torch.std_mean(samples.float(), 0, correction=0)
            self.factor = 1 / deviation.clamp(min=1)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean).mul_(self.factor).float()


class AgentLayer(nn.Linear):
    """A first layer for `(..., agents, inputs)`. With `ids`, it also knows each agent's place."""

    def __init__(self, team: Team, width: int, ids: bool) -> None:
        super().__init__(team.observation_size, width)
        # The same as appending a one-hot vector to each observation.
        self.places = nn.Parameter(0.1 * torch.randn(team.agents, width)) if ids else None

    def forward(self, observation: Tensor) -> Tensor:
        hidden = super().forward(observation)
        return hidden if self.places is None else hidden + self.places


def masked_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """With no mask, all count."""
    if mask is None:
        return values.sum() / values.numel()
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)


def clip_gradients(parameters: list[nn.Parameter], most: float) -> None:
    """As `clip_grad_norm_`, in a third of its time for a few small tensors."""
    gradients = [x.grad.view(-1) for x in parameters]
    factor = most / (torch.linalg.vector_norm(torch.cat(gradients)) + 1e-6)
    if not factor.is_cpu or factor < 1:  # A look costs nothing on the CPU.
        torch._foreach_mul_(gradients, factor.clamp_(max=1))


def pick(data: TensorDictBase, dim: int, indices: Tensor) -> TensorDictBase:
    """A minibatch. `index_select` is several times faster than brackets."""
    size = [len(indices) if at == dim else n for at, n in enumerate(data.batch_size)]
    return data.apply(lambda x: x.index_select(dim, indices), batch_size=size)


def side_by_side(one: Callable, other: Callable) -> tuple:
    """The results of both. `other` runs in a second thread, in the caller's grad mode."""
    later = _second_thread().apply_async(torch.set_grad_enabled(torch.is_grad_enabled())(other))
    try:
        return one(), later.get()
    finally:
        later.wait()  # It must not change a network that an interrupted run is saving.


@cache
def _second_thread() -> ThreadPool:
    """A daemon, since VMAS steps more slowly beside other threads."""
    return ThreadPool(1, torch.set_num_threads, [torch.get_num_threads()])
