"""A corpus of speech, which `data.codec` asks for. Its recordings become token ids before anything else reads them.

1. `tables.py` finds out what a table holds: the names of clips, the clips themselves, or their token ids.
2. `clips.py` finds the clips that a table names. `raylm.data.build.speech_corpus` gathers them into splits.
3. `coding.py` runs the codec, and writes the ids into temporary files. From there on, they are a corpus of token ids,
   or one of prompts with responses if there are transcripts.

`transcripts.py` has the vocabulary, and turns text into ids. The codecs themselves are in `raylm.codecs`.
"""
