from graphferry._uploads import weights_of

__all__ = ["weights_of"]
