"""What the primitives need to know of an element's type, which they have by name."""

import ml_dtypes
import numpy as np


def itemsize(dtype: str) -> int:
    return np.dtype(getattr(ml_dtypes, dtype, str(dtype))).itemsize
