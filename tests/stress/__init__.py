"""Long runs, each started by its tox environment. The tests run a short version of some."""
