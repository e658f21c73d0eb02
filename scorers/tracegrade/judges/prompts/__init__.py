"""What a judge is shown and asked, and how its reply is read."""
