"""What differs between processors. No code outside this package tests for a kind of device."""
