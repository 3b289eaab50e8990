"""Layers that several recipes use. Each is tested against its plain formula."""
