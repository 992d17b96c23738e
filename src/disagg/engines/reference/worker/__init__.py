"""The prefill and decode processes."""
