# @package _global_
# A corpus too large to read first: data.train=FILE_OR_FOLDER, or data.dataset=NAME.
_kind_of_data_: stream
data:
  name: stream
