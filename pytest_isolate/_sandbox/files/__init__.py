"""What a sandbox can see and change of the files, and the mounts or Landlock rules that hold it."""
