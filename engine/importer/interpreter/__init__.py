"""Interprets the blocks of `ir`, one operator at a time."""
