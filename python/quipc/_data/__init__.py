"""Turns data files and chats into batches of tokens and labels."""
