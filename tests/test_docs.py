"""Runs the examples of the README and the docs.

A block that starts with `# name.py` or `# name.yaml` is written to that file. Other `python` blocks are executed,
`pycon` blocks are doctests, and `yaml` blocks must be valid settings. In a `console` block each `$` command is run,
and the lines after it must stand in its output. `sh` blocks set up environments, and are not run.
"""

import doctest
import os
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, python

import paramgroups
from paramgroups._config.schedules import BUILT_IN
from paramgroups._config.selectors import ROLES

pytestmark = pytest.mark.slow

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    ROOT / "benchmarks" / "README.md",
    *sorted((ROOT / "docs").rglob("*.md")),
]
PRESETS = {path.stem for path in (ROOT / "configs" / "optim").glob("*.yaml") if path.stem != "base"}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def run_page(page):
    warnings.simplefilter("error", paramgroups.ParamGroupsWarning)
    scope, ran = {"__name__": "page"}, 0
    for language, text in blocks(page):
        if name := re.match(r"# (\w+\.(?:py|yaml))\n", text):
            Path(name[1]).write_text(text)
        elif language == "python":
            exec(text, scope)
        elif language == "pycon":
            test = doctest.DocTestParser().get_doctest(text, scope, page.name, None, 0)
            assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test, clear_globs=False).failed
            scope = test.globs
        elif language == "yaml":
            paramgroups.OptimizerFactory.from_config(yaml.safe_load(text))
        elif language == "console":
            for command, *expected in (part.splitlines() for part in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]):
                output = subprocess.run(command, shell=True, check=True, stdout=subprocess.PIPE, text=True).stdout
                assert set(expected) - {"..."} <= set(output.splitlines()), output
        ran += 1
    print(f"{ran} blocks")


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p)], ids=lambda page: page.name)
def test_the_examples_run(tmp_path, page):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    output = python(__file__, page, cwd=tmp_path, env={**os.environ, "PATH": path})
    assert f"{len(blocks(page))} blocks" in output


def test_the_recipe_page_has_each_preset():
    assert set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs" / "recipes.md").read_text(), re.MULTILINE)) == PRESETS


def test_every_key_and_public_name_is_in_the_reference():
    keys, api, grouping = ((ROOT / "docs" / name).read_text() for name in ("keys.md", "api.md", "grouping.md"))
    presets = [path.stem for path in (ROOT / "configs" / "optim").glob("*/*.yaml")]
    keys += (ROOT / "docs" / "schedules.md").read_text()
    names = [*BUILT_IN, *(key for own in BUILT_IN.values() for key in own), *presets]
    assert [name for name in names if f"`{name}`" not in keys] == []
    assert [role for role in ROLES if f"`{role}`" not in grouping] == []
    assert [name for name in paramgroups.__all__ if not re.search(rf":: paramgroups.{name}\b", api)] == []


def test_the_tables_of_keys_are_the_parsers():
    from tables import with_tables  # not at the top, since this file also runs as a script

    assert [page.name for page in PAGES if with_tables(page.read_text()) != page.read_text()] == [], (
        "Run scripts/generate."
    )


def test_the_site_builds_without_a_warning_and_its_search_finds_a_key(tmp_path):
    from playwright.sync_api import sync_playwright

    python("-m", "sphinx", "--fail-on-warning", "--quiet", ROOT / "docs", tmp_path)
    assert "learning rate from short runs" in (tmp_path / "api.html").read_text()
    with sync_playwright() as playwright:
        chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))))
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.goto(f"{(tmp_path / 'search.html').as_uri()}?q=frozen_after")
        page.wait_for_selector("#search-results a:has-text('Config reference')")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", prose)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


if __name__ == "__main__":
    sys.path.insert(0, os.getcwd())
    run_page(Path(sys.argv[1]))
