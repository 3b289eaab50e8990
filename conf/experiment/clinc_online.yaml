# @package _global_
# CLINC150's ten domains in turn, with online EWC and twice the epochs.
defaults:
  - clinc_domains
  - _self_
trainer: {epochs: 6, ewc_lambda: 200.0, ewc_decay: 1.0, ewc_examples: 1024}
validation: {warmup_epochs: 4}  # consolidate where the rate is low
