"""The host side of the GEMM main loops, which matmul, fp8, grouped matmul and conv2d share."""
