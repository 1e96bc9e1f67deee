"""Conversations: their recipe, the chat template that renders them, and the assistant's parts."""
