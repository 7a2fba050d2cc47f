"""The rows of an Excel workbook."""

import logging
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path

from gpt1_jax.data.header import Cells
from gpt1_jax.data.text import open_bytes
from gpt1_jax.errors import UserError

log = logging.getLogger(__name__)


def sheet_rows(path: Path) -> Iterator[tuple[int, Cells]]:
    """The sheet that Excel would open on, with each formula's last value."""
    import openpyxl  # slow to import, and few runs need it
    from openpyxl.utils.escape import unescape

    with open_bytes(path) as file:
        try:
            with warnings.catch_warnings(action="ignore"):  # they are about styles
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheet = book.active if book.active in book.worksheets else book.worksheets[0]
            if len(book.worksheets) > 1:
                log.warning(
                    "%s: reading only the sheet %r, which was left open.", path, sheet.title
                )
            sheet.reset_dimensions()  # some programs record them wrongly, which would lose rows
            for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
                yield number, [unescape(cell) if isinstance(cell, str) else cell for cell in row]
        except (zipfile.BadZipFile, KeyError, OSError, SyntaxError) as error:
            raise UserError(
                f"Cannot read {path} as an Excel workbook ({error}). Save it again, with no "
                "password."
            ) from error
