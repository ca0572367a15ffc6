"""The typed result of each command. They become JSON only when they are stored or printed."""
