"""MM regression: a bisquare S-estimate from random subsets, then a bisquare M-step."""
