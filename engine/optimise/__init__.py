"""Makes a model faster to serve: the batchability analysis, ragged batches, fused attention, Winograd convolution."""
