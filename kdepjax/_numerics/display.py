"""Tables of text, for terminals and for notebooks."""

from collections.abc import Sequence
from html import escape
from importlib.util import find_spec
from typing import Any, NamedTuple

import narwhals as nw

_MOST_ROWS = 20


class Display(NamedTuple):
    title: str
    rows: Sequence[Sequence[str]]
    header: Sequence[str] = ()

    def text(self) -> str:
        rows = [self.header, *self._shown()] if self.header and self.rows else self._shown()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join([self.title, *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)])

    def html(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            return "<tr>" + "".join(f'<{tag} style="text-align:left">{escape(c)}</{tag}>' for c in cells) + "</tr>"

        head = f"<thead>{line('th', self.header)}</thead>" if self.header and self.rows else ""
        body = "".join(line("td", row) for row in self._shown())
        return f"<div><strong>{escape(self.title)}</strong><table>{head}<tbody>{body}</tbody></table></div>"

    def _shown(self) -> list[Sequence[str]]:
        if len(self.rows) <= _MOST_ROWS:
            return list(self.rows)
        return [*self.rows[:_MOST_ROWS], [f"and {len(self.rows) - _MOST_ROWS:,} more", *[""] * (len(self.rows[0]) - 1)]]


class Displayed:
    """Shows the same summary in a terminal and in a notebook."""

    def _display(self) -> Display:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._display().text()

    def _repr_html_(self) -> str:
        return self._display().html()


def to_frame(columns: dict[str, Any]) -> Any:
    """A pandas table, or a polars one if only that is installed."""
    backend: Any = next((name for name in ("pandas", "polars") if find_spec(name)), None)
    if backend is None:
        raise ImportError("to_frame needs pandas or polars: pip install pandas")
    return nw.from_dict(columns, backend=backend).to_native()
