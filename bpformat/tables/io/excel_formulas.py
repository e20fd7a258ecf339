"""Detection of xlsx formulas without a calculated value, which calamine reads as zero or empty."""

import re
import zipfile
from typing import IO
from xml.etree import ElementTree

_FORMULA_CELL = re.compile(rb"<c ([^>]*)>\s*<f\b[^>]*?(?:/>|>[^<]*</f>)\s*(?:<v>([^<]*))?")


def find_uncalculated_formula(stream: IO[bytes], sheet_name: str) -> str | None:
    """Return the reference, such as C2, of a formula that a library wrote and no spreadsheet has calculated."""
    if not zipfile.is_zipfile(stream):
        return None
    with zipfile.ZipFile(stream) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            return None
        workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        sheet = next(sheet for sheet in workbook.iterfind(".//{*}sheet") if sheet.get("name") == sheet_name)
        relationship_id = next(value for key, value in sheet.items() if key.endswith("}id"))
        relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        target = next(entry.attrib["Target"] for entry in relationships if entry.get("Id") == relationship_id)
        xml = archive.read(target[1:] if target.startswith("/") else f"xl/{target}")
    formulas = _FORMULA_CELL.findall(xml) if b"</f>" in xml else []
    # openpyxl writes no value. XlsxWriter writes 0, and requests a calculation when the workbook is opened.
    needs_calculation = any(entry.get("fullCalcOnLoad") in ("1", "true") for entry in workbook.iterfind("{*}calcPr"))
    has_placeholders = needs_calculation and all(value in (b"", b"0") for _, value in formulas)
    for attributes, value in formulas:
        if has_placeholders or not (value or b't="str"' in attributes):
            reference = re.search(rb'\br="(\w+)"', attributes)
            return reference[1].decode() if reference else "a cell"
    return None
