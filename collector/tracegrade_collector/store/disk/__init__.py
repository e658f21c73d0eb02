"""SQLite files that commit in groups and repair themselves, and the directory that holds them."""
