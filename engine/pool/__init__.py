"""Starts and supervises worker processes for the scheduler, and connects other frontends to it."""
