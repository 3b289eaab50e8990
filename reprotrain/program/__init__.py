"""These modules call the user's program, and take its inventory: code, values and inputs."""
