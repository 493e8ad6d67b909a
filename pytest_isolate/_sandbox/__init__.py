"""The keeper and init: building the walls and limits that a spec asks for."""
