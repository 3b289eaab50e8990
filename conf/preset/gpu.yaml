# @package _global_
# Settings that suit a GPU. For several GPUs, set trainer.shards to their number.
trainer: {precision: bf16, tf32: true, shards: 1, eval_batch_size: 256}
run: {device: cuda, workers: 2}
