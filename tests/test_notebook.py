from base64 import b64decode
from pathlib import Path

import nbformat
import numpy as np
from helpers import read_video
from nbclient import NotebookClient

NOTEBOOK_PATH = Path(__file__).parent.parent / "examples" / "swingup.ipynb"


def test_notebook_is_valid_and_has_no_outputs():
    notebook = nbformat.read(NOTEBOOK_PATH, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_notebook_trains_and_embeds_media_without_installing(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    notebook = nbformat.read(NOTEBOOK_PATH, as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = {cell.id: cell.get("outputs") for cell in notebook.cells}

    assert outputs["install"] == []
    assert ": solved (rig: 1 link" in outputs["train"][-1].text
    for cell_id, mime_type, name in [("plot", "image/png", "swingup.png"), ("rotary", "image/gif", "rotary.gif")]:
        assert b64decode(outputs[cell_id][0].data[mime_type]) == (tmp_path / name).read_bytes()
    embedded_video = outputs["video"][0].data["text/html"].partition("data:video/mp4;base64,")[2].partition('"')[0]
    assert b64decode(embedded_video) == (tmp_path / "swingup.mp4").read_bytes()
    # The link has the only warm colour, and the rail is at row 184.
    first_frame, *_, last_frame = read_video(tmp_path / "swingup.mp4")[1]
    first_rows, last_rows = (
        np.nonzero(frame[..., 0] - 100.0 > frame[..., 2])[0] for frame in (first_frame, last_frame)
    )
    assert last_rows.mean() < 170 < 198 < first_rows.mean()
