"""The comparison of nested models."""
