"""The built-in scenarios. They use only what `simledger` exports."""
