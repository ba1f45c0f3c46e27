"""What is wrong with the data: text that is cut or can't be written, the report of `check`, and the pieces to add."""
