"""The examples in the docs run, their links lead somewhere, and every public name is in them."""

import re
import runpy
from pathlib import Path

import pytest

import marl_envs
from marl_envs import testing, transforms

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("specs/*.md"))]
PAGES += [ROOT / "tutorials" / "README.md"]
TEXTS = {page: page.read_text(encoding="utf-8") for page in PAGES}


def run_examples(page, folder, with_ray=False):
    blocks = re.findall(r"```python\n(.*?)```", TEXTS[page], re.DOTALL)
    script = folder / "example.py"
    script.write_text("\n".join(x for x in blocks if ("import ray\n" in x) == with_ray), "utf-8")
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize(
    "page", [x for x in PAGES if "```python" in TEXTS[x]], ids=lambda x: x.name
)
def test_the_examples_run(page, tmp_path):
    run_examples(page, tmp_path)  # Those that need a cluster are run by test_ray.py.


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", TEXTS[page]):
        path = (page.parent / target).resolve() if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", TEXTS[path], re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


@pytest.mark.parametrize("module", [marl_envs, transforms, testing])
def test_every_public_name_exists_and_is_on_the_api_page(module):
    for name in module.__all__:
        assert getattr(module, name) and re.search(rf"[`.]{name}[`.]", TEXTS[ROOT / "docs/api.md"])
