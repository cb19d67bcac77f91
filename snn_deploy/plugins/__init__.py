"""What installed packages add. The command line asks this for its flags, so nothing here imports torch."""
