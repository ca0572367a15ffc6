"""Each kind of fault: arm, fire, undo."""
