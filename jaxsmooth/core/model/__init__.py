"""Penalties, the working model and its builder."""
