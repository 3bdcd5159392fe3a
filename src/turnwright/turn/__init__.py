"""One assistant turn, from the engine's output to events, without I/O. Start at turn.py.

    Turn -> TokenAttempt | ChatAttempt -> AttemptResult -> RetryPolicy -> deliver | retry | fail

An attempt is one request to the engine. In token mode a retry is a *resume*: it keeps a prefix of the output.
"""
