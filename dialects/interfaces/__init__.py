"""What an op may declare about itself. Passes ask these interfaces, and not the op's class."""
