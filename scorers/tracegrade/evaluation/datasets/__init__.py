"""Reads tables and files of rows, as people and other tools save them."""
