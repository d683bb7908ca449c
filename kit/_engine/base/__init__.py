"""What the client and the worker both stand on: settings, the world, commits and telemetry."""
