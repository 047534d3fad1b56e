#!/usr/bin/env python3
"""Sets up .venv beside this file if need be, then runs the quick start or the tests. Needs only Python 3.11+."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / os.environ.get("KDEPJAX_VENV", ".venv")
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TASKS = {
    "quickstart": ("examples", ["notebooks/quickstart.py"]),
    "test": ("test", ["-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "4", "--dist", "worksteal"]),
}


def main() -> int:
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit("usage: python run.py quickstart | test [pytest options]")
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("kdepjax needs Python 3.11 or newer")
    extra, arguments = TASKS[sys.argv[1]]
    # A first run that was interrupted leaves an interpreter without pip.
    if not PYTHON.exists() or subprocess.run([PYTHON, "-m", "pip", "--version"], capture_output=True).returncode:
        print(f"Installing into {ENVIRONMENT}", flush=True)
        for broken in ENVIRONMENT.glob("**/site-packages/pip-*.dist-info"):
            shutil.rmtree(broken)
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    install = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--editable", f".[{extra}]"]
    return subprocess.call(install, cwd=ROOT) or subprocess.call([PYTHON, *arguments, *sys.argv[2:]], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
