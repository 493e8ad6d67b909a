"""What a run has written: listing it, and bringing to the host what is kept."""
