from pathlib import Path

import pytest

NOTEBOOK = Path(__file__).parents[2] / "examples" / "notebook.ipynb"


@pytest.mark.thorough
def test_the_notebook_shows_what_it_says(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    pytest.importorskip("ipykernel")
    for name in ("TMPDIR", "IPYTHONDIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    notebook = nbclient.execute(nbformat.read(NOTEBOOK, as_version=4), cwd=tmp_path)
    plain, ours, unseeded, seeded = (
        "".join(output.get("text") or output["data"]["text/plain"] for output in cell.outputs)
        for cell in notebook.cells
        if cell.get("outputs")
    )
    assert (plain, ours) == ("False", "True")
    assert unseeded.startswith("DIFFERENT from step 12") and "np.random.default_rng().normal()" in unseeded
    assert seeded.startswith("IDENTICAL")
