"""Write one run of a model down as a program, noting which element each operation reads."""
