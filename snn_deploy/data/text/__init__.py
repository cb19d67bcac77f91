"""Tables in text files, such as CSV and TSV: `sheet` reads the cells, and `columns` says what they are."""

SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
