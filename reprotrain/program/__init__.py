"""The user's program as something to compare: its code, its values and its inputs."""
