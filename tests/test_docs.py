"""Every sample in the README, the manual and the docstrings runs."""

import doctest
import importlib
import pkgutil
import re
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from manual_samples import ALGORITHMS_HEADING, RECIPES, ROOT, SAMPLE

import gradtransforms as gt

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = [module.name for module in pkgutil.walk_packages(gt.__path__, "gradtransforms.")]


def samples(page):
    text = page.read_text(encoding="utf-8")
    if page == RECIPES:  # training/test_recipes.py runs the rest
        text = text.partition(ALGORITHMS_HEADING)[0]
    return SAMPLE.findall(text)


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_samples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for sample in samples(page):
        exec(compile(sample, page.name, "exec"), namespace)


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples_print_what_they_say(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"gt": gt, "jax": jax, "jnp": jnp, "np": np, "optax": optax}
    assert doctest.testmod(importlib.import_module(name), extraglobs=names).failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    text = SAMPLE.sub("", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_is_current_and_has_every_public_name():
    written = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert written == runpy.run_path(ROOT / "docs" / "make_reference.py")["build_page"]()
    assert [name for name in gt.__all__ if not re.search(rf"### {name}\b", written)] == []
