"""Ridge regression: standardization, the rules for k, and the robust estimators."""
