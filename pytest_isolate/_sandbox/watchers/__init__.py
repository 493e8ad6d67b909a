"""The parts of the broker that log what tests touch. They never decide whether a call is allowed."""
