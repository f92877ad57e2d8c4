"""torchvision's operators, written in PyTorch's own, so that models which call them run without that library."""
