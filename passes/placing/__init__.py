"""What the passes that place ops and lower them for the CPU share."""
