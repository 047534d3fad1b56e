"""Warnings about data that breaks a test's assumptions."""
