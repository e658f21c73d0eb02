"""What runs inside a worker process. The collector never imports it."""
