"""The private names of torch that the VMAS adapter uses."""

from __future__ import annotations

from operator import attrgetter

# It rises with each write to a tensor. Tensors from inference mode have none.
version_of = attrgetter("_version")
