"""From data frames to arrays. The dependency on pandas starts here."""
