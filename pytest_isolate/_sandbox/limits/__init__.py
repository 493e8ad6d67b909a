"""Limits on memory and tasks for hosts without cgroups: the keeper counts, and kills what passes one."""
