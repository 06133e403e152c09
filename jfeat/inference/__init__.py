"""Applying a trained network to many images."""
