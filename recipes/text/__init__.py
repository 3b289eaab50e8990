"""Finding, reading, tokenising and caching text, for all recipes."""
