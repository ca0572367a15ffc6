"""Lines to messages: what each line reports, and which rank printed it."""
