"""Searches and iterations that do not depend on a model."""
