"""What a child takes over from the process that forked it, and what it must renew."""
