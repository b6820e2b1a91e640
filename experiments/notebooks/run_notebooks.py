"""Run notebooks in an empty directory and save their outputs, without progress bars or warnings.

python experiments/notebooks/run_notebooks.py experiments/notebooks/*.ipynb
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from nbclient import NotebookClient
from tqdm import tqdm


def run_notebook(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    with TemporaryDirectory() as directory:
        client = NotebookClient(notebook, record_timing=False, coalesce_streams=True, store_widget_state=False)
        client.execute(cwd=directory)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    nbformat.write(notebook, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("notebooks", type=Path, nargs="+")
    for path in tqdm(parser.parse_args().notebooks, unit="notebook"):
        run_notebook(path)


if __name__ == "__main__":
    main()
