"""Listeners show and record what a run does. None of them changes the state."""
