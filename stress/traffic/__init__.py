"""The seeded plan of each step. Everything here is a pure function of the scenario."""
