"""Scripts that make the tables which the package ships."""
