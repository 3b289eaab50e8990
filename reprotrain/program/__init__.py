"""Looking into the user's program: its code, and the objects that it keeps."""
