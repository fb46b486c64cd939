"""torch's ops that take a function. Each is replaced in Dynamo's graph, before autograd sees it."""
