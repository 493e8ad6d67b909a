"""Why a wall broke a test, and what tests touched."""
