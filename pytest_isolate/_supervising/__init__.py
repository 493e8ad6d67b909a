"""Everything that stays outside the walls: launch, deadlines, kept outputs and stamping."""
