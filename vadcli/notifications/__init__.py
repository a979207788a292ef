"""Event notifications: JSON webhooks, and messages through Apprise."""
