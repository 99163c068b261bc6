"""What stands in for the HTP on this machine."""
