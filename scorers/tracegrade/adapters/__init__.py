"""One module for each library whose scorers run here. `scoring/foreign.py` imports it when it meets one of them."""
