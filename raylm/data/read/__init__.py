"""From the user's files to documents. Each document comes out once and unaltered, or an error says where it failed.

Reading has three stages, with a module for each:

1. `files` finds the files that a path means, with the help of `listing`, `archives` and `folder_rules`. `splits` then
   tells the training files from held-out ones, with the help of `cards`.
2. `units` cuts those files into work units, which can be read in parallel.
3. `documents` reads a work unit and checks each record. Start there. `example_records` handles those with a prompt.

`formats` has one module for each file format. They build on `inputs` (what a reader is given), `records` (what it
yields), `fields` (finding `data.field`), `decoding` (bytes to text) and `byte_ranges` (splitting a large file).
`lines` and `prompt_file` read the small files that are no corpus.

To add a file format:

1. Write a module in `formats` with a generator `read(span, reading, counts)` that yields a `Record` for each
   document. `formats/json_lines.py` is a short example for text, and `formats/arrow.py` for a binary format.
2. Add an entry with its file endings to the table `FORMATS` in `formats/__init__.py`. Folders, globs, compression
   and `data.bad_records` then work for it. If its records have fields, add its name to `FORMATS_WITH_FIELDS` there.
3. Add its name to `FileFormat` in `raylm/settings/config.py`, and remove its endings from `BINARY_ENDINGS` in
   `folder_rules.py` if they are there.
4. Add a sample to tests/test_reading.py and a row to the table in docs/data.md.
"""
