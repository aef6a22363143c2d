"""Keeps stdout for a summary that another program will read."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TextIO


@contextmanager
def alone_on_stdout() -> Iterator[TextIO]:
    """A stream that ends up on stdout. What an env or its library prints goes to stderr."""
    summary, kept = io.StringIO(), os.dup(1)
    sys.stdout.flush()
    os.dup2(2, 1)  # Workers inherit it.
    try:
        with redirect_stdout(sys.stderr):
            yield summary
    finally:
        if sys.__stdout__:
            sys.__stdout__.flush()
        os.dup2(kept, 1)
        os.close(kept)
        print(summary.getvalue(), end="")
