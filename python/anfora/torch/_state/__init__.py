"""The Python objects that code could reach, and what it has changed in them."""
