"""Type aliases for array code."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Scalar = Any  # a Python or NumPy number: a compiled loop keeps the width that it is given
