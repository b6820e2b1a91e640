"""The notebooks and the manual's examples, as they are written, on the real SmolLM2 with the shipped checkpoint."""

import json
import re
from ast import literal_eval
from pathlib import Path

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell

from ctx_to_lora import ContextModel
from ctx_to_lora.assets import SHIPPED, bundled
from ctx_to_lora.cli.main import main

ROOT = Path(__file__).parent.parent
QUESTION = "In what year did the library open?"
NOTEBOOK_DIRECTORY = ROOT / "experiments" / "notebooks"


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def run_example(page, index=0):
    names = {}
    exec(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[index], names)
    return names


def run_notebook(name, replacements=None):
    """What each cell shows, by media type."""
    shell = InteractiveShell()
    outputs = []
    for cell in json.loads((NOTEBOOK_DIRECTORY / name).read_text())["cells"]:
        if cell["cell_type"] == "code":
            source = "".join(cell["source"])
            for old, new in (replacements or {}).items():
                source = source.replace(old, new)
            outcome = shell.run_cell(source)
            outcome.raise_error()
            outputs.append(shell.display_formatter.format(outcome.result)[0])
    return outputs


def test_the_readme_example(capsys):
    run_example("README.md")
    shown_answers = re.findall(r'\?",  # (.*)', (ROOT / "README.md").read_text())
    assert len(shown_answers) == 7
    assert capsys.readouterr().out.splitlines() == shown_answers
    assert Path("adapter/adapter_config.json").exists()


def test_the_example_of_retrieval(capsys):
    names = run_example("docs/long-documents.md")
    model = names["model"]
    assert len(names["index"].passages) == 2
    assert capsys.readouterr().out == model.generate(QUESTION, model.retrieve_adapter(names["index"], QUESTION)) + "\n"


def test_the_example_of_editing_a_memory():
    names = run_example("docs/long-documents.md", 1)
    model = names["model"]
    expected = ["The office opens at nine.", "Parking is beside the station."]
    office, parking = model.read(expected)
    torch.testing.assert_close(
        names["adapter"].weights, model.solve(office + parking).scaled(1.2).weights, atol=0.01, rtol=0.01
    )


def test_ask_needs_no_checkpoint(capsys):
    path = bundled("data") / "harbor_library.md"
    main(["ask", str(path), QUESTION])
    model = ContextModel.from_pretrained(SHIPPED)
    assert capsys.readouterr().out == model.generate(QUESTION, model.build_index(path.read_text())) + "\n"


def test_the_shipped_checkpoint_and_its_adapters_are_within_their_size_limits():
    assert sum(file.stat().st_size for file in (bundled("data") / SHIPPED).iterdir()) <= 25e6
    ContextModel.from_pretrained(SHIPPED).internalize("The mill is old.").save_pretrained("adapter")
    assert Path("adapter/adapter_model.safetensors").stat().st_size <= 16e6


def test_the_notebook_from_a_document_to_an_export(capsys):
    outputs = run_notebook("document_to_adapter.ipynb")
    reloaded_answer = literal_eval(outputs[-1]["text/plain"])
    assert reloaded_answer and f"<td>{reloaded_answer[:20]}" in outputs[2]["text/html"]  # the first table of answers
    assert "bytes  adapter.gguf" in capsys.readouterr().out


def test_the_notebook_of_packs_and_masks():
    assert sum("image/png" in cell for cell in run_notebook("packs_and_masks.ipynb")) == 2


def test_the_notebook_that_compares_settings(llama):
    """On a tiny base, since the real one takes minutes."""
    outputs = run_notebook("compare_settings.ipynb", {"model=smollm2-135m": f"model.name={llama}", "=512": "=2048"})
    assert sum("image/png" in cell for cell in outputs) == 5


@pytest.mark.parametrize("path", sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb")), ids=lambda path: path.stem)
def test_each_notebook_has_its_outputs_saved(path):
    cells = [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
    assert all(cell["outputs"] for cell in cells)
    assert all(output["output_type"] != "error" for cell in cells for output in cell["outputs"])
