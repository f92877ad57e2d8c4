"""Opens a TorchScript file and replays it, one operator at a time."""
