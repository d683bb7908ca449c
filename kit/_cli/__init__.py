"""The `kit` command, on Typer and Rich."""
