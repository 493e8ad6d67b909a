"""--isolate-files=fresh: undoing what each child wrote."""
