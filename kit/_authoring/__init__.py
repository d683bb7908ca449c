"""What workflow and step code is written with."""
