"""The types and errors from which the keys of a scenario, a fault or a back end are built."""
