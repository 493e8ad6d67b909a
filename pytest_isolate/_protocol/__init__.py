"""Every process: the messages that cross between them, and their framing."""
