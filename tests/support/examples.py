"""Runs the examples of a page."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("specs/*.md")),
]
PAGES += [ROOT / "tutorials" / "README.md"]


TEXTS = {page: page.read_text(encoding="utf-8") for page in PAGES}


def run_examples(page, folder, with_ray=False):
    blocks = re.findall(r"```python\n(.*?)```", TEXTS[page], re.DOTALL)
    script = folder / "example.py"
    script.write_text("\n".join(x for x in blocks if ("import ray\n" in x) == with_ray), "utf-8")
    runpy.run_path(str(script), run_name="__main__")
