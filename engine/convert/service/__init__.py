"""Runs conversions in sandboxed converter processes."""
