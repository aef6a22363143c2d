import os

import pytest
import torch
from support import other_device


@pytest.fixture(autouse=True)
def device():
    name = os.environ.get("MARL_ENVS_TEST_DEVICE")
    if not name:
        pytest.skip("`make gpu` runs this test")
    if name == other_device.NAME:
        other_device.install()
    elif name != "cpu" and not torch.cuda.is_available():
        pytest.exit(f"These tests need an NVIDIA GPU, and torch {torch.__version__} sees none.", 1)
    return torch.empty(0, device=name).device
