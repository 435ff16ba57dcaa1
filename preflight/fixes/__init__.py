"""Finding the changes that make a job fit, and writing them in the user's own words."""
