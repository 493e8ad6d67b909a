"""The walls and limits, as the operating system offers them."""
