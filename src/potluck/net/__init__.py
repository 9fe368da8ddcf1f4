"""The network under pools and volunteers."""
