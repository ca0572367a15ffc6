"""The table of known log messages. To add a message, add a row to one of these modules."""
