"""Code shared by two or more families."""
