"""From a formula's text to its terms. Nothing here reads data."""
