"""`verify`: proving a stored run, or testing a setup before a long one."""
