"""Parses the request body of every protocol into typed conversations and parameters."""

from handlers.request.body import parse_request
from handlers.request.conversation import Conversation, Message, Request
from handlers.request.json_parser import parse_json
from handlers.request.parameters import Grammar, Parameters

__all__ = [
    "Conversation",
    "Grammar",
    "Message",
    "Parameters",
    "Request",
    "parse_json",
    "parse_request",
]
