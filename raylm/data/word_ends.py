"""Where a long text can be cut without changing its token ids."""

import re

# A word ends before a space or newline that follows a visible character. GPT-2's pre-tokenizer cuts there too: none of
# its pieces runs from a visible character into white space, and none depends on the text before it.
WORD_END = re.compile(r"(?<=\S)[ \n]")
# Llama 3's and Qwen's pre-tokenizers join punctuation and the line ends after it, so they allow only these cuts.
WORD_END_AT_SPACE = re.compile(r"(?<=\S) ")

# The same rule for UTF-8 bytes. It may miss a word end, but it must not find a false one, so it lists only ranges
# that hold no white space.
WORD_END_BYTES = re.compile(
    rb"(?:[!-~]"  # Visible ASCII.
    rb"|[\xc3-\xdf][\x80-\xbf]"  # U+00C0 to U+07FF: most alphabets.
    rb"|[\xe4-\xed][\x80-\xbf]{2}"  # U+4000 to U+D7FF: Chinese characters and Hangul.
    rb"|\xe3\x80\x82)"  # The Chinese full stop.
    rb"(?=[ \n]|\r\n)"
)

TAIL_CHARACTERS = 1000  # Nearly every text has a word end this close to its end, so the tail is searched first.


def last_word_end(text: str) -> int:
    """The index of the last word end in `text`, or 0 if it has none."""
    tail_start = max(0, len(text) - TAIL_CHARACTERS)
    for start in (tail_start, 0):
        ends = [match.start() for match in WORD_END.finditer(text, start)]
        if ends:
            return ends[-1]
    return 0
