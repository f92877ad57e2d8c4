"""Winograd convolution, F(2x2, 3x3), for the optimised cache: 16 products for four results, in place of 36."""
