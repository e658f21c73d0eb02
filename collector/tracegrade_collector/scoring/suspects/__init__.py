"""`suspect_rate`: `model` learns which traces tend to fail, `quota` takes the top share, and `learners` keeps both."""
