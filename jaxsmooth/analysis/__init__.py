"""Predictions, intervals, tests, profiles and diagnostics of one fit."""
