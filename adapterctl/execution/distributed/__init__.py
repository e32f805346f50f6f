"""One command on the several processes of a launcher."""
