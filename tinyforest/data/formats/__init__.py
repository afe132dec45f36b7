"""One module for each file format. `registry` selects among them by content."""
