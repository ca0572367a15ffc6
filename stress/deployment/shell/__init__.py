"""Works out which commands a shell script would run, and with what, while running nothing."""
