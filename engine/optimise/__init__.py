"""Makes a converted model faster to serve: the batchability analysis, fused attention and Winograd convolution."""
