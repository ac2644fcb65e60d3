"""Parsing of delimited text, workbooks and DataFrames."""
