"""Control groups: finding a parent, and both versions behind one interface."""
