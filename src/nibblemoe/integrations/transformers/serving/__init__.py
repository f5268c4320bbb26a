"""`transformers serve`, for one model that is already loaded. Its queue, routes, streams and parsers are used as is.

fields  what a request may hold
engine  runs our decoder in the server's generating thread
app     the handlers that join the two, and the form of errors

transformers promises none of these classes, so the `serve` extra names the release that they were checked against.
"""
