"""Adapters to other libraries. Each imports its library, and nothing else imports them."""
