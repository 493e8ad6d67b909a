"""The limits on a candidate, and its fault."""

MAX_BYTES = 256 * 2**20
MAX_PATHS = 10_000


class BadCandidate(Exception):
    """The candidate cannot be laid over its base, and that is its own doing."""
