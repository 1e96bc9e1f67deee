"""What the user asked for: lengths, mixtures, schedules and limits, each checked once."""
