# @package _global_
# OpenNMT-py's brnn model and training, as it published them.
defaults:
  - override /data: multi30k
  - override /recipe: nmt_brnn

vocabulary: {tokens: spaces, min_count: 1}
model:
  width: 500
  layers: 2
  dropout: 0.3
  embedding_dropout: 0.0
  tie_embeddings: false
  sparse_embeddings: true  # the same update under plain SGD, with less to add and to send
  init_range: 0.1
  embedding_scale: 1.0
  label_smoothing: 0.0
  loss_per: sentence
trainer: {epochs: null, max_steps: 100000, batch_size: 64, clip_norm: 5.0, ema_decay: null}
optimizer: {name: sgd, lr: 1.0, weight_decay: 0.0}
schedule: {name: step, warmup_steps: 0, start_step: 50000, every_steps: 10000, factor: 0.5}
run: {log_every: 50}
