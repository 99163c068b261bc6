"""What a module declares of itself: its entries, their ports, and how long its state lives."""
