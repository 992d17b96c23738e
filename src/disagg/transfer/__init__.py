"""The library that engines embed. `disagg` exports its public names."""
