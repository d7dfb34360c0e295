"""Norms, the polar factor, and the smoothness of a loss in each norm."""
