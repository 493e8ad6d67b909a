"""`pytest-isolate why`: finding the test on which another one's result depends."""
