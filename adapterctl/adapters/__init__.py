"""What an adapter means, apart from how its files spell it."""
