"""What it takes for this PyTorch to run a TorchScript file from another release, build or device."""
