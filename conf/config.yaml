# Later entries win, and the command line wins over all. `schema` is the trainer's typed
# config with its defaults; keys that start with an underscore are for the command line alone.
defaults:
  - schema
  - data: null
  - model: null
  - recipe: null
  - experiment: null
  - preset: null
  - _self_
