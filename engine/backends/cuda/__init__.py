"""What the backends' GPU sessions share. It runs on the CPU too, which is how it is tested without a GPU."""
