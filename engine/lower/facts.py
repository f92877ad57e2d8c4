"""What is known of symbolic sizes and numbers."""

from __future__ import annotations

from engine.torch_private import ShapeEnv


class Facts(ShapeEnv):
    def __init__(self) -> None:
        super().__init__(specialize_zero_one=False, duck_shape=False)
