"""Progress bars, driven from the host between compiled batches."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(total: int, description: str, progress: bool | None, *, concrete: bool = True) -> Any:
    """A tqdm bar. For `progress=None` it shows only at a terminal or in a notebook; under a trace, never."""
    if progress is None:
        progress = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(total=total, desc=description, disable=not (progress and concrete), leave=False)
