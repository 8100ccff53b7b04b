"""The prediction log, production performance, alarms and segments."""
