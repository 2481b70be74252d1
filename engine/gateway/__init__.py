"""A request in, a response out: routing, providers, retries, the budget and the journal.

It knows no scheduler and writes no log. Start at `gateway.py`.
"""
