"""What every other layer shares: errors, stored records and the encoding of values."""
