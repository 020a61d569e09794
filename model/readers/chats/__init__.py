"""Exports of messengers. Each reader yields chats, and `dialogue` makes conversations of them."""
