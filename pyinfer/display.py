"""Tables that read well in a terminal and in a notebook. Names may come from a file, so they always stay text."""

import html
import numbers
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

MOST_ROWS_UNSCROLLED = 25


def printable(text: str) -> str:
    """Text from a file or a model must not be able to steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def _cell(value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_cell, value))
    return f"{value:.3g}" if isinstance(value, float | np.floating) else printable(str(value))


@dataclass
class Table:
    header: Sequence[str] | None
    rows: Iterable[Sequence[object]]
    title: str = ""
    """Lines that go above it."""

    def text(self, width: int = 1000) -> str:
        from rich import console, table, text

        rows = [[text.Text(_cell(value)) for value in row] for row in self.rows]
        titles = self.header or [""] * len(rows[0])
        columns = [table.Column(text.Text(title), overflow="fold") for title in titles]
        grid = table.Table(*columns, box=None, show_header=bool(self.header), pad_edge=False)
        for row in rows:
            grid.add_row(*row)
        screen = console.Console(width=width, color_system=None, force_jupyter=False)
        with screen.capture() as captured:
            screen.print(grid if rows else "")
        body = "\n".join(line.rstrip() for line in captured.get().splitlines())
        return "\n\n".join(part for part in (printable(self.title), body) if part)

    def html(self) -> str:
        def line(tag: str, row: Sequence[object]) -> str:
            sides = ["right" if isinstance(value, numbers.Real) else "left" for value in row]
            cells = (
                f'<{tag} style="text-align:{side}">{html.escape(_cell(value))}</{tag}>'
                for side, value in zip(sides, row, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        rows = [line("td", row) for row in self.rows]
        head = f"<thead>{line('th', self.header)}</thead>" if self.header and rows else ""
        scroll = ' style="max-height:30em;overflow:auto"' if len(rows) > MOST_ROWS_UNSCROLLED else ""
        title = "".join(f"<p>{html.escape(_cell(text))}</p>" for text in self.title.splitlines())
        return f"{title}<div{scroll}><table>{head}<tbody>{''.join(rows)}</tbody></table></div>"


class Shown:
    """Gives a class its looks from its `table`."""

    def table(self) -> Table:
        raise NotImplementedError

    def __str__(self) -> str:
        return self.table().text()

    def _repr_html_(self) -> str:
        return self.table().html()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


class Records(np.ndarray[Any, np.dtype[Any]]):
    """A structured array that shows as a table. Its columns are plain arrays."""

    def __getitem__(self, key: Any) -> Any:
        item = super().__getitem__(key)
        return np.asarray(item) if isinstance(item, Records) and not item.dtype.names else item

    def table(self, title: str = "") -> Table:
        return Table(self.dtype.names, self.ravel().tolist(), title)

    def __str__(self) -> str:
        return self.table().text() if self.dtype.names else super().__str__()

    def _repr_html_(self) -> str | None:
        return self.table().html() if self.dtype.names else None
