"""The HTTP front: it sends each request to a prefill and a decode worker at once, and relays the reply."""
