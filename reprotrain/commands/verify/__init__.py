"""`verify` proves a stored run (`runs.py`), or tests a setup before a long one (`setups.py`)."""
