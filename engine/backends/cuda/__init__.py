"""The tuned sessions of a GPU's workers. They run on the CPU too, which is how they are tested without one."""
