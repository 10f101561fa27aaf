"""Quantised weights in the GEMMs: templates/gemm/quantized."""
