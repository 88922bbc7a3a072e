"""From a pasted log to the faults in it: cleaning, then reports, then rules, then ranking.

Logs are untrusted and may be huge, so every repeat in a regular expression here has an upper bound, and rules hold
plain phrases only. That keeps the time linear.
"""
