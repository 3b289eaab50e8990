"""Translation with OpenNMT-py's brnn model."""
