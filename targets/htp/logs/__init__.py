"""What the logs of QNN, and of the programs that use it, mean."""
