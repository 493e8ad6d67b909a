"""The session, a pytest inside the walls: plans, wide fixtures, attempts and reports."""
