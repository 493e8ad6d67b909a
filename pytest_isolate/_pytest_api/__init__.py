"""pytest's private names, and what is built on them: phases, reports and capture."""
