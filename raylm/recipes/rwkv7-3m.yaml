# The defaults of AGENDD/TTS-RWKV: 3.3M parameters, on FocalCodec tokens of LibriTTS.
# It is set up for a GPU with 24 GB, such as an RTX 4090. Install the extra `fla` for the recurrence's kernel.
model: {family: rwkv7}
data: {tokenizer: none, field: audio_token, vocab_size: 8193, seq_len: 2048, validation_fraction: 0.005}
train: {epochs: 4000, batch_size: 128, micro_batch_size: 64, compile: auto, max_skips: 10, eval_every: 1000}
optim: {name: adamw, lr: 0.0001, betas: [0.9, 0.999], weight_decay: 0, schedule: constant, warmup: 0, clip: 0}
