"""Attribute transfer: learning to rewrite text from one attribute to another, with no paired examples."""
