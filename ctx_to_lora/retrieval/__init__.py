"""Lexical retrieval of a document's passages. It needs no model."""
