"""Reading users' text and splitting it by document."""
