# @package _global_
# Your own files, with the recipe's defaults. Chosen by itself when data.train is set.
data:
  name: files
