"""What tests cannot do to files on the poorer hosts, in the words of the header and of hints."""

NO_NEW_FILES = "the project is read-only, /tmp and /dev/shm are closed, and chmod is not held"
NO_MOVES = "before Linux 5.19, Landlock refuses every rename or link from one folder to another"
