"""The inference engines that run stored models. `base.py` lists them, and imports none."""
