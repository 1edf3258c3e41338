"""Deciding what becomes of every module, before anything is written."""
