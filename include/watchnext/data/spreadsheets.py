"""Keeps a spreadsheet from evaluating a CSV cell as a formula, by a leading apostrophe."""

import pyarrow as pa
import pyarrow.compute as pc

# Apostrophes that already precede a formula character are escaped too, which makes the encoding reversible.
_FORMULA_PREFIX = r"'*[=+\-@\t\r\n]"


def escape_formulas(cells: pa.Array) -> pa.Array:
    encoded = cells.dictionary_encode()
    return pc.replace_substring_regex(encoded.dictionary, f"^({_FORMULA_PREFIX})", r"'\1").take(encoded.indices)


def unescape_formulas(cells: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(cells, f"^'({_FORMULA_PREFIX})", r"\1")
