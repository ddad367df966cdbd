"""From the user's files to the sequences of token ids that a model trains on.

Data is prepared once, into shards in a cache, and every run then reads its sequences from those shards.

- `read/` turns files into documents.
- `build/` turns documents into shards. Start at `build/prepare.py`.
- `tokenizer.py` turns text into token ids, and `token_text.py` turns them back. `special_tokens.py` finds the end
  token. `fast_encoding.py` has the fast paths, for the forms in `tokenizer_forms.py`. `word_ends.py` says where a long
  text may be cut.
- `examples.py` describes records with a prompt, such as chats, and lists the files that handle them.
- `speech/` turns recordings and their transcripts into token ids.
- `shards.py` and `dataset.py` are the stored format: Arrow files of token ids, and the manifest that lists them.
- `sequences.py` cuts shards into sequences, `order.py` shuffles and mixes those, and `loader.py` gives each step its
  batch. To follow training, start at `loader.py`.
"""
