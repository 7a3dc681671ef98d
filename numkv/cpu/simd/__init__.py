"""Vector registers for kernels."""
