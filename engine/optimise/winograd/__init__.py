"""Winograd's F(2x2, 3x3) for the convolutions of a prepared model: 16 products for four results, in place of 36."""
