"""Shows a run or a comparison, in a terminal or as a page."""
