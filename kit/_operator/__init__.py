"""What the command and the dashboard share: what an operator is told about runs, and can do to them."""
