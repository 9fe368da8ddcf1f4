"""What a stage does differently on a graphics card."""
