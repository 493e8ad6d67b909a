"""The broker, by which init answers system calls, and its handlers for files and signals."""
