"""The sources of draft tokens. Each leaves them in the slots' histories, for the one verify step."""
