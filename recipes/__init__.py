"""Ready-made trainers. Each is what a user would write on the public API."""
