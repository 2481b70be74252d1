"""The built-in scenarios. They use only what `simledger` and `simledger.tasks` export."""
