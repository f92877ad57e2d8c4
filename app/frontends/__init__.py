"""Extra processes that speak HTTP for the one worker pool (`--fronts`)."""
