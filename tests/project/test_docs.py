"""The examples in the docs run, their links lead somewhere, and every public name is in them."""

import re

import pytest
from support.examples import PAGES, ROOT, TEXTS, run_examples

import marl_envs
from benchmarks import page as page_of_results
from marl_envs import testing, transforms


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


def test_the_page_of_benchmarks_is_the_one_that_the_results_give():
    assert TEXTS[ROOT / "docs/benchmarks.md"] == page_of_results.text()
