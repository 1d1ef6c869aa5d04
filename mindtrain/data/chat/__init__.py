"""Conversations and preference pairs: from records to packed rows."""
