"""Protocol adapters. Each parses a body and formats responses, stream events and errors."""
