"""Takes each row of a run through the application and the scorers."""
