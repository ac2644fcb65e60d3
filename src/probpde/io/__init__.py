"""Reading problem files and tables, and writing result directories."""
