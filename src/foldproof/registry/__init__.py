"""The champion: comparison, promotion rule, approval and rollback."""
