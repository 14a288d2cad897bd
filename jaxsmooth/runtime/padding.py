"""Size buckets: data of similar length are padded to one shape and share a compiled program."""

import math

import numpy as np

ALIGNMENT_BYTES = 64
MAX_NARROW_COLUMNS = 4  # NumPy copies rows this short faster one column at a time


def get_padded_size(n: int) -> int:
    """Round `n` rows up to a bucket size. Above 1,024 rows the padding is at most 12.5%."""
    power_of_two = 1 << (max(n, 2) - 1).bit_length()
    step = max(power_of_two // 4, 128) if n <= 1024 else power_of_two // 16
    return -(-n // step) * step


def pad_rows(values: np.ndarray, size: int, fill: float | np.ndarray = 0) -> np.ndarray:
    """Pad `values` to `size` rows with `fill`, aligned so that JAX on a CPU need not copy it.

    If `values` is the leading rows of an equal, read-only result of `pad_rows`, that is reused.
    """
    shape = (size, *values.shape[1:])
    byte_count = math.prod(shape) * values.itemsize
    base = values.base
    if (
        isinstance(base, np.ndarray)
        and (base.dtype, base.shape) == (np.uint8, (byte_count + ALIGNMENT_BYTES,))
        and not base.flags.writeable
        and values.flags.c_contiguous
    ):
        padded = _view_aligned(base, shape, values.dtype)
        if padded.ctypes.data == values.ctypes.data and (padded[len(values) :] == fill).all():
            return padded
    padded = allocate_aligned(shape, values.dtype)
    if values.ndim == 2 and not values.flags.c_contiguous and shape[1] <= MAX_NARROW_COLUMNS:
        for j, column_fill in enumerate(np.broadcast_to(fill, values.shape[1])):
            padded[: len(values), j], padded[len(values) :, j] = values[:, j], column_fill
    else:
        padded[: len(values)], padded[len(values) :] = values, fill
    return padded


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialized array that JAX on a CPU need not copy."""
    buffer = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT_BYTES, np.uint8)
    return _view_aligned(buffer, shape, dtype)


def _view_aligned(buffer: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    start = -buffer.ctypes.data % ALIGNMENT_BYTES
    return buffer[start : start + len(buffer) - ALIGNMENT_BYTES].view(dtype).reshape(shape)
