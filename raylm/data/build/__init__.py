"""Preparing a data set: from documents to shards of token ids.

Start at `prepare.py`, which looks in the cache, and then read `builder.py`, which runs these stages in order:

1. `corpus.py` finds the files and divides them into work units. `doubts.py` checks the settings against them, and
   `example_sources.py` finds out which sources hold prompts or chats. For speech, `speech_corpus.py` finds the
   recordings, and `speech_stage.py` turns them into files of token ids, which the later stages read.
2. `selection.py` decides which documents are kept, and in which split.
3. `survey.py` makes a first pass, if one is needed to train a tokenizer or to find duplicates.
4. `packing.py` tokenizes each work unit with `encoding.py`, and writes its shards.
5. `slicing.py` cuts finished shards, to apply `data.max_tokens` or to hold out the tail of a corpus.

Stages 3 and 4 handle each work unit on its own, so they can run on a cluster. The shards depend only on the files and
the settings, and never on the number of workers.
"""
