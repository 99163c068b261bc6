"""What the HTP accepts, as one table that needs no vendor library."""
