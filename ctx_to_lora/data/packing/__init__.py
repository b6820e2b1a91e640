"""Planning packs under the token budgets."""
