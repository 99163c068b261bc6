"""Learning the rules by asking the vendor's backend, and testing them against it."""
