"""Tools that read a run or test a setup. None of them changes a run."""
