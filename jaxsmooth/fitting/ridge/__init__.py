"""The data preparation and compiled functions behind `js.ridge`."""
