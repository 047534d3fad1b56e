"""Runs notebooks from top to bottom and saves their outputs; with --small, runs them quickly and saves nothing."""

import argparse
import os
from pathlib import Path

import nbformat
from nbclient import NotebookClient

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(Path(__file__).parent.glob("*.ipynb")))
parser.add_argument("--small", action="store_true")
arguments = parser.parse_args()
if arguments.small:
    os.environ["KDEPJAX_SMALL"] = "1"
for path in arguments.notebooks:
    print(path.name, flush=True)
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=None, record_timing=False).execute()
    if not arguments.small:
        nbformat.write(notebook, path)
