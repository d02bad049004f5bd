"""Features that the core reaches only through its tables: hypernetworks, dynamic tokenization and completion."""
