"""Messages to a cause: what failed first, who waited for whom, and whom to suspect."""
