"""Reports on a ridge fit."""
