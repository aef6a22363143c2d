"""With no OpenGL, EnvPool's MuJoCo ends the whole process. So another process tries first."""

from __future__ import annotations

import subprocess
import sys
from functools import cache

_TRIAL = """
pool = envpool.make("InvertedPendulum-v4", env_type="gymnasium", render_mode="rgb_array")
pool.reset()
pool.render()
"""


@cache
def require_opengl() -> None:
    # Which libraries MuJoCo finds depends on what was imported, and in which order.
    imports = ", ".join(name for name in list(sys.modules) if name in ("envpool", "mujoco"))
    command = [sys.executable, "-c", f"import {imports}{_TRIAL}"]
    trial = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
    if trial.returncode:
        raise RuntimeError("OpenGL failed in a trial")
