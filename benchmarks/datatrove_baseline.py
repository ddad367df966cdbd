"""The baseline of `preparation`: tokenizes a folder of JSON Lines files with datatrove.

    python -m benchmarks.datatrove_baseline CORPUS TOKENIZER OUT PROCESSES

It writes the token ids to the files OUT/*.ds, as uint16 and in the order of the input.
"""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer


def main(corpus: str, tokenizer: str, out: str, processes: str) -> None:
    tokenize = DocumentTokenizer(out, tokenizer, eos_token="<|endoftext|>", shuffle_documents=False)
    executor = LocalPipelineExecutor([JsonlReader(corpus), tokenize], tasks=int(processes), logging_dir=f"{out}-logs")
    executor.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
