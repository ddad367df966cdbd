# A small RWKV-7 that learns to speak from a folder of recordings. It needs data.path, and the extra `speech`.
model: {family: rwkv7, width: 96, layers: 2, head_size: 32}
data: {codec: codec2, seq_len: 2048, validation_fraction: 0.05}
# On a small corpus, speech still gets clearer after the validation loss has begun to rise. So only the last step is
# evaluated, which makes its weights the run's best.
train: {epochs: 14, batch_size: 16, max_skips: 10, eval_every: 0}
optim:
  name: muon
  lr: 0.003
  muon_lr_scale: 4
  embedding_lr_scale: 20
  weight_decay: 0.3
  schedule: wsd
  warmup: 10
  decay: 0.6
  final_lr_scale: 0
