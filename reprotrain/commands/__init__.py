"""Each command that reads, proves or forks a stored run has a module here."""
