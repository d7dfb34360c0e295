"""The notebooks run from top to bottom, and are stored with clean output."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def outputs(notebook):
    return [output for cell in code_cells(notebook) for output in cell.outputs]


def count_pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


def complaints(notebook):
    """Errors, and the stream that warnings and progress bars go to."""
    return [o for o in outputs(notebook) if o.output_type == "error" or o.get("name") == "stderr"]


def test_the_notebooks_are_found():
    assert NOTEBOOKS


@each_notebook
def test_stored_after_one_clean_run(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not any("execution" in cell.metadata for cell in cells), "timestamps are stored"
    assert not complaints(notebook)
    assert count_pictures(notebook)


@pytest.mark.slow
@each_notebook
def test_runs_and_draws_its_pictures(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)  # it would override the kernel's inline backend
    notebook = nbformat.read(path, as_version=4)
    stored = count_pictures(notebook)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert count_pictures(notebook) == stored
    assert not [o.text for o in complaints(notebook) if "Warning:" in o.text]
    assert not list(tmp_path.iterdir()), "the notebook left files behind"
