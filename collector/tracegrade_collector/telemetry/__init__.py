"""What the collector says about itself: its log and its metrics."""
