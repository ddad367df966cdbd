"""Where a long text can be cut without changing its token ids."""

import re

# A word ends before a space or line end that follows a visible character. GPT-2's pre-tokenizer cuts there too: none
# of its pieces runs from a visible character into white space, and none looks back.
WORD_END = re.compile(r"(?<=\S)[ \n]")
# The same in UTF-8, for the visible characters of ASCII, of most alphabets and of Chinese with its full stop.
WORD_END_BYTES = rb"(?:[!-~]|[\xc3-\xdf][\x80-\xbf]|[\xe4-\xed][\x80-\xbf]{2}|\xe3\x80\x82)(?=[ \n]|\r\n)"


def last_word_end(text: str) -> int:
    """Where the last of the word ends near the end of `text` is, or 0."""
    for reach in (1000, len(text)):
        if ends := [match.start() for match in WORD_END.finditer(text, max(0, len(text) - reach))]:
            return ends[-1]
    return 0
