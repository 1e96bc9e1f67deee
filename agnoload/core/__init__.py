"""What every layer shares: sources and their fields, ragged arrays, and checks of options."""
