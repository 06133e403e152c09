"""Measuring and showing what a network has learned. Labels are used here and nowhere else."""
