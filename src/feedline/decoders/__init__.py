"""What bytes mean. A decoder takes bytes and a name for its errors, and never opens a file."""
