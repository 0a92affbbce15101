"""Weight formats, rounding and checkpoint readers. It has no kernels."""
