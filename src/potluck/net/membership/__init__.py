"""What pools and volunteers share: admission to a host, and copies of its model."""
