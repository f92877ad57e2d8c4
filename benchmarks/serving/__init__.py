"""Serves three models with graphferry and its peers, in interleaved rounds. docs/performance.md has the method."""
