"""Files without mounts: the broker makes, for a test, the changes that Landlock cannot grant safely.

Landlock grants a right on a whole folder or not at all, so it cannot allow new files beside old ones that
must stay as they are. It therefore refuses both, and the broker does the allowed part itself. A call that
the broker passes on is still judged by Landlock, so it is always safe to pass on a call that Landlock covers.
"""
